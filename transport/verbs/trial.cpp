#include "transport/verbs/trial.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include "transport/loop/watched_file.hpp"

namespace paceline::verbs {
namespace {

// Two packets of the largest MTU.
constexpr std::size_t trial_bytes = 8192;
constexpr std::size_t source_part = 0;
constexpr std::size_t target_part = 1;
constexpr std::size_t receive_part = 2;
constexpr std::chrono::seconds trial_patience{2};

}  // namespace

Trial::Trial(QueuePair& queue_pair)
    : queue_pair_(queue_pair),
      arena_(Arena::allocate(receive_part * trial_bytes + 1, Sharing::none)),
      region_(queue_pair.domain().register_memory(part(0, arena_->span().bytes), Domain::Access::remote_write)) {
  std::ranges::generate(part(source_part, trial_bytes), [at = 0]() mutable { return std::byte(1 + at++ % 251); });
  queue_pair_.post_receive({.kind = Request::Kind::receive,
                            .id = receive_part,
                            .memory = part(receive_part, 1),
                            .local_key = region_->local_key});
}

std::span<std::byte> Trial::part(std::size_t index, std::size_t bytes) const {
  return {arena_->span().data + index * trial_bytes, bytes};
}

std::string Trial::word() const {
  return fmt::format("{} {}", region_->remote_key, reinterpret_cast<std::uintptr_t>(part(target_part, 0).data()));
}

void Trial::send(const std::string& peers_word) {
  std::array<Request, 2> chain{
      {{.kind = Request::Kind::write, .memory = part(source_part, trial_bytes), .local_key = region_->local_key},
       {.signalled = true, .id = 1, .memory = part(source_part, 1), .local_key = region_->local_key}}};
  std::istringstream(peers_word) >> chain[0].remote_key >> chain[0].remote_address;
  queue_pair_.post_sends(chain);
}

boost::asio::awaitable<void> Trial::run(boost::asio::io_context& loop, std::string peers_word, bool connected_first) {
  const auto failure = [](std::string_view what, Error::Kind kind = Error::Kind::input) {
    return Error(fmt::format("RDMA connects, but a trial write {}; compare the MTUs of both hosts and the switch, or "
                             "name other rdma.cards",
                             what),
                 kind);
  };
  const auto deadline = std::chrono::steady_clock::now() + trial_patience;
  if (connected_first) send(peers_word);  // On iWARP the other side may not.
  for (int awaited = 2; awaited > 0;) {
    queue_pair_.take_events();
    queue_pair_.arm();
    Completion completion;
    if (queue_pair_.poll({&completion, 1}) == 0) {
      // The peer may only be busy, so this is worth another try.
      if (std::chrono::steady_clock::now() >= deadline) throw failure("did not arrive", Error::Kind::running);
      co_await readable_by(loop, queue_pair_.event_descriptor(), deadline);
      continue;
    }
    if (completion.failure != nullptr) throw failure(fmt::format("failed ({})", completion.failure));
    --awaited;
    if (completion.id != receive_part) continue;
    if (!std::ranges::equal(part(target_part, trial_bytes), part(source_part, trial_bytes))) throw failure("lost data");
    if (!connected_first) send(peers_word);
  }
}

}  // namespace paceline::verbs
