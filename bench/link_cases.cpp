// A bare link, with no runtime above it: link_ping_pong, and link_stream for bandwidth and message rate.

#include <optional>

#include <boost/asio/co_spawn.hpp>

#include "bench/cases.hpp"
#include "transport/loop/poller.hpp"
#include "transport/network.hpp"

namespace paceline::bench {
namespace {

namespace asio = boost::asio;

constexpr Lane lane = 1;
constexpr std::size_t burst = 256;
constexpr std::byte filling{0x5A};

struct Stamp {
  enum class Answer : std::uint64_t { none, empty, same_size };

  std::uint64_t serial = 0;
  Answer answer = Answer::none;
};

// Either end. It checks the order of what arrives, and reads a byte of each cache line, as any use of it would: on
// shared memory nothing else touches a large payload.
class End final : public Receiver {
 public:
  End(asio::io_context& loop, const Order& order, bool takes_turns = false)
      : spin_(loop),
        window_{order.pieces, order.bytes, takes_turns},
        source_(Arena::allocate(order.bytes, Sharing::read)) {
    std::fill_n(source_->span().data, order.bytes, filling);
  }

  void start(std::shared_ptr<Link> opened) {
    link = std::move(opened);
    link->open_inbox(lane, window_);
    link->start(*this);
  }

  void send(std::size_t bytes, Stamp::Answer answer) {
    link->lend(Header::of(lane, Stamp{sent_, answer}), source_->span().subspan(0, bytes),
               transfers_[sent_ % transfers_.size()]);
    ++sent_;
  }

  std::shared_ptr<Link> link;
  std::uint64_t received = 0;
  std::optional<Error> failure;

 private:
  void on_message(const Header& header, Lease lease) override {
    const auto stamp = header.as<Stamp>();
    const auto bytes = lease.bytes();
    std::byte difference{};
    for (std::size_t at = 0; at < bytes.size(); at += 64) difference |= bytes[at] ^ filling;
    if (stamp.serial != received++ || difference != std::byte{}) throw Error("a message was lost or damaged");
    lease.drop();
    if (stamp.answer == Stamp::Answer::none) return spin_.interrupt();
    send(stamp.answer == Stamp::Answer::empty ? 0 : bytes.size(), Stamp::Answer::none);
  }
  void on_failure(const Error& error) override { failure = error; }

  SpinBreaker spin_;
  Window window_;
  std::shared_ptr<Arena> source_;
  std::array<UnwatchedDone, 2 * burst> transfers_;  // Twice, since an answer may come before the last Done.
  std::uint64_t sent_ = 0;
};

awaitable<void> connect(Network& network, std::string address, Transport transport, End& end) {
  end.start(co_await network.connect(Address::parse(address), transport));
}

// Each iteration sends `messages`, and waits for an answer to the last.
void measure_link(benchmark::State& state, const Site& site, const Order& order, std::size_t messages) {
  const auto partner = site.start(order);
  asio::io_context loop(1);
  const auto network = host_network(loop, {Secret::of_user()}, {});
  const auto end = std::make_unique<End>(loop, order, messages == 1);
  asio::co_spawn(loop, connect(*network, partner->address(), order.transport, *end), rethrow);
  while (!end->link) loop.run_one();

  Stopwatch watch(static_cast<std::size_t>(state.max_iterations));
  for (std::uint64_t answers = 1; state.KeepRunning(); ++answers, watch.lap()) {
    for (std::size_t message = 1; message < messages; ++message) end->send(order.bytes, Stamp::Answer::none);
    end->send(order.bytes, messages == 1 ? Stamp::Answer::same_size : Stamp::Answer::empty);
    while (end->received < answers && !end->failure) loop.run_one();
    if (const auto& failure = end->failure) throw Error(*failure);
  }
  watch.report(state, messages * order.bytes);
  state.SetItemsProcessed(state.iterations() * static_cast<std::int64_t>(messages));
  asio::co_spawn(loop, end->link->close(), rethrow);
  loop.run();
}

}  // namespace

void echo(const Order& order) {
  if (order.pieces > max_slots || order.bytes > std::size_t{64} << 20) throw input_error("the window is too large");
  asio::io_context loop(1);
  const auto network = host_network(loop, {Secret::of_user()}, {});
  const auto end = std::make_unique<End>(loop, order);
  auto listener = network->listen(Address::parse(order.address), order.transport, [&](std::shared_ptr<Link> link) {
    if (!end->link) end->start(std::move(link));
  });
  announce(listener->address().text());
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!end->link && loop.run_one_until(deadline) > 0) continue;
  listener.reset();
  loop.run();
}

void register_link_cases(const Site& site, Transport transport) {
  const auto add = [&](const std::string& name, std::uint64_t bytes, std::uint32_t window, std::size_t messages) {
    const Order order{.task = "echo", .transport = transport, .bytes = bytes, .pieces = window};
    benchmark::RegisterBenchmark(name.c_str(), measure_link, site, order, messages)
        ->Unit(benchmark::kMicrosecond)
        ->UseRealTime();
  };
  for (const std::uint64_t bytes : {8, 256, 4096, 65536}) {
    add(fmt::format("link_ping_pong/{}/{}", to_string(transport), bytes), bytes, 2, 1);
  }
  for (const std::uint64_t bytes : {64, 4096, 65536, 262144, 1048576}) {
    for (const std::uint32_t window : {1, 8, 32}) {
      add(fmt::format("link_stream/{}/{}/window:{}", to_string(transport), bytes, window), bytes, window, burst);
    }
  }
}

}  // namespace paceline::bench
