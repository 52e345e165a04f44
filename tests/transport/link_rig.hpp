#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "tests/transport/fake_verbs.hpp"
#include "transport/network.hpp"

namespace paceline::test {

struct Transfer final : Done {
  void on_done(bool success) override {
    EXPECT_FALSE(sent.has_value()) << "done twice";
    sent = success;
    if (then) then();
  }

  std::optional<bool> sent;
  std::function<void()> then;
};

/// One end of a link, which records all that happens to it.
struct End final : Receiver {
  struct Message {
    Lane lane = 0;
    std::uint64_t tag = 0;
    std::vector<std::byte> bytes;  ///< As they were on arrival.
    Lease lease;
  };

  void on_message(const Header& header, Lease lease) override;
  void on_failure(const Error& error) override;

  Transfer& lend(Lane lane, std::uint64_t tag, LocalSpan payload);
  Transfer& put(std::uint64_t tag, LocalSpan payload, RemoteSpan target);
  [[nodiscard]] bool all_done() const;

  std::shared_ptr<Link> link;
  bool holds_leases = false;
  std::function<void()> after_message;
  std::deque<Message> messages;
  std::deque<Transfer> transfers;
  std::optional<std::string> failure;
  bool closed = false;
};

/// Two ends of a link on one loop. `a` is the side that connected.
class LinkRig : public testing::Test {
 protected:
  /// Through the real handshake. Returns the error, or nothing if `a.link` and `b.link` are set.
  std::string dial(Transport connecting, Transport listening);
  void connect_fake(FakeFabric::Settings settings = {});
  void start();
  void TearDown() override;

  /// Runs the loop until `condition` holds, and fails the test if that takes absurdly long.
  void run_until(const std::function<bool()>& condition);
  /// Runs the loop until a message has gone there and back, so that all sent before has arrived.
  void round_trip();
  void begin_close(End& end);
  void spawn(awaitable<void> work);

  /// An arena whose bytes depend on their place and on `seed`.
  LocalSpan patterned(std::size_t bytes, Sharing sharing, unsigned seed = 0);

  boost::asio::io_context loop;
  std::vector<std::string> log;
  Secret secret{"what both ends know", "the test"};
  std::unique_ptr<Network> network_a = host_network(loop, {secret}, {});
  std::unique_ptr<Network> network_b =
      host_network(loop, {secret}, [this](Severity, std::string_view line) { log.emplace_back(line); });
  std::shared_ptr<FakeFabric> fabric;
  std::vector<std::shared_ptr<Arena>> arenas;
  End a;
  End b;
};

[[nodiscard]] std::vector<std::byte> copy_of(LocalSpan span);
/// Why RDMA cannot be tested here; empty if it can.
[[nodiscard]] std::string why_no_rdma();

}  // namespace paceline::test
