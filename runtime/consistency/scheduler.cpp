#include "runtime/consistency/scheduler.hpp"

#include <algorithm>
#include <limits>

#include "base/errors.hpp"

namespace paceline {

Scheduler::Scheduler(const Consistency& consistency, std::uint32_t workers)
    : in_rounds_(consistency.in_rounds), bound_(consistency.staleness), workers_(workers) {}

void Scheduler::restart(std::span<const Rank> members, Clock clock) {
  std::ranges::fill(workers_, Worker{});
  for (const Rank rank : members) {
    if (rank.value >= workers_.size()) workers_.resize(rank.value + 1);
    workers_[rank.value] = {.takes_part = true, .clock = clock, .next_read = clock + 1};
  }
  update_.reserve(in_rounds_ ? members.size() : 1);
  highest_clock_ = clock;
  find_floors();
}

void Scheduler::on_rest(Rank worker) {
  if (worker.value >= workers_.size()) return;
  workers_[worker.value].pushed = false;
  workers_[worker.value].takes_part = false;
  find_floors();
}

void Scheduler::on_push(Rank worker) {
  Worker& state = workers_[worker.value];
  check(state.takes_part && !state.pushed, "a worker has one push at a time");
  state.pushed = true;
  if (state.next_read <= state.clock) {  // It went on without reading.
    state.next_read = state.clock + 1;
    find_floors();
  }
}

std::span<const Rank> Scheduler::take_update() {
  update_.clear();
  for (std::uint32_t rank = 0; rank < workers_.size(); ++rank) {
    const Worker& state = workers_[rank];
    if (in_rounds_ && state.takes_part && !state.pushed) return {};
    if (!state.pushed || (bound_ && state.clock >= lowest_next_read_ + *bound_)) continue;
    update_.push_back(Rank{rank});
    if (!in_rounds_) break;
  }
  for (const Rank rank : update_) {
    Worker& state = workers_[rank.value];
    state.pushed = false;
    state.clock = state.clock + 1;
    highest_clock_ = std::max(highest_clock_, state.clock);
  }
  if (!update_.empty()) find_floors();
  return update_;
}

Verdict Scheduler::judge_read(Rank worker) const {
  const Worker& state = workers_[worker.value];
  if (state.pushed || (bound_ && state.clock > lowest_clock_ + *bound_)) return Verdict::hold;
  return bound_ && highest_clock_ > state.clock + *bound_ ? Verdict::keep : Verdict::answer;
}

std::uint64_t Scheduler::on_read(Rank worker) {
  Worker& state = workers_[worker.value];
  state.next_read = state.clock + 1;
  if (bound_) find_floors();
  return state.clock.value - lowest_clock_.value;
}

void Scheduler::find_floors() {
  lowest_clock_ = lowest_next_read_ = Clock{std::numeric_limits<std::uint64_t>::max()};
  for (const Worker& state : workers_) {
    if (!state.takes_part) continue;
    lowest_clock_ = std::min(lowest_clock_, state.clock);
    lowest_next_read_ = std::min(lowest_next_read_, state.next_read);
  }
}

}  // namespace paceline
