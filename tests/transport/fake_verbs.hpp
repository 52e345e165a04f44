#pragma once

#include <array>
#include <deque>
#include <limits>
#include <map>
#include <optional>

#include <boost/asio/io_context.hpp>

#include "transport/file.hpp"
#include "transport/verbs/provider.hpp"

namespace paceline::test {

/// Two connected queue pairs that are as strict as the strictest hardware, where Soft-RoCE forgives. A breach fails the
/// test. Requests run late, as on a card, and the checks are:
/// - a send slot is freed only when a completion at or after it is polled;
/// - a send must find a receive, and the side that connected must send first;
/// - keys are checked even for inline data, and a local key is never a remote one;
/// - an event comes only for a completion that is added while the queue is armed;
/// - memory stays registered while a request names it.
class FakeFabric : public std::enable_shared_from_this<FakeFabric> {
 public:
  struct Settings {
    std::size_t max_message_bytes = 16384;
    std::size_t max_inline_bytes = 200;
  };

  FakeFabric(boost::asio::io_context& loop, Settings settings);

  /// Side 0 is the one that connected.
  [[nodiscard]] std::unique_ptr<verbs::QueuePair> queue_pair(std::size_t side);

  static constexpr std::size_t unlimited = std::numeric_limits<std::size_t>::max();
  /// Posting is refused after this many more requests, in the middle of a chain if need be.
  std::size_t posts_left = unlimited;
  /// The request after this many completes with an error.
  std::size_t successes_left = unlimited;
  std::size_t registrable_bytes = unlimited;
  /// Requests run just before their queue is armed: after its last poll, and so with no event.
  bool runs_only_before_arming = false;
  bool runs_nothing = false;
  /// Writes succeed, and change nothing.
  bool loses_writes = false;

  /// Makes the card's descriptor readable, and tells both sides when either reads it.
  void raise_fault(std::string what_happened);

  std::size_t registrations = 0;
  std::size_t requests_posted = 0;
  std::size_t requests_signalled = 0;
  std::size_t doorbells = 0;
  std::size_t events_missed = 0;
  /// Whether the device may yet read this memory.
  [[nodiscard]] bool may_touch(std::span<const std::byte> memory) const;
  [[nodiscard]] std::size_t remotely_writable_bytes() const;

 private:
  class Pair;
  struct Registered;
  struct Memory {
    std::size_t side = 0;
    std::span<std::byte> span;
    verbs::Domain::Access access{};
  };
  struct Side {
    bool armed = false;
    bool has_received = false;
    std::deque<verbs::Request> to_run;
    std::deque<std::uint64_t> slots;
    std::deque<verbs::Request> receives;
    std::deque<std::pair<verbs::Completion, bool>> completions;  // True for a send.
    File events_in;
    File events_out;
    verbs::QueuePair* pair = nullptr;
  };

  [[nodiscard]] bool covers(std::uint32_t key, std::size_t side, std::span<const std::byte> memory,
                            verbs::Domain::Access least) const;
  void run(std::size_t side);
  [[nodiscard]] const char* execute(std::size_t side, const verbs::Request& request);
  void complete(std::size_t side, verbs::Completion completion, bool of_send);

  boost::asio::io_context& loop_;
  Settings settings_;
  std::array<Side, 2> sides_;
  std::map<std::uint32_t, Memory> regions_;  // By local key, which is even; the remote key is one more.
  std::uint32_t next_key_ = 2;
  File faults_in_;
  File faults_out_;
  std::string fault_;
};

}  // namespace paceline::test
