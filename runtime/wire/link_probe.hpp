#pragma once

#include <array>

#include "runtime/wire/role.hpp"

/// On a slow TCP network, a window that suits a fast one overflows the switches' queues, and a round then waits for its
/// unluckiest flow to recover from the losses. So one worker times its link before the first table is declared, and the
/// table's chunks and window are fitted to that.
namespace paceline {

/// The worker's side. It lends on the probe's lane, and the shard answers each with an empty put.
class LinkProbe {
 public:
  static constexpr std::size_t messages = 16;

  awaitable<LinkSpeed> run(Role& role, Peer& shard);
  void on_answer(Role& role);

 private:
  awaitable<void> send(Role& role, Peer& shard, std::size_t count, LocalSpan payload);

  std::shared_ptr<Arena> payload_;
  std::array<UnwatchedDone, messages> transfers_;
  std::size_t sent_ = 0;
  std::vector<std::chrono::microseconds> answered_at_;
};

/// The shard's side, for one worker.
class ProbeTarget {
 public:
  explicit ProbeTarget(Peer& worker);
  void answer();

 private:
  Peer& worker_;
  std::array<UnwatchedDone, LinkProbe::messages> answers_;
  std::size_t answered_ = 0;
};

/// Lowers the chunk size, and sets the window unless the user did, so that what `flows` connections through one link
/// have in flight takes about 10 ms to cross it. It leaves a table on a fast network as it is.
void fit_to_link(TableSpec& spec, const LinkSpeed& speed, std::size_t flows);

}  // namespace paceline
