#include "runtime/consistency/scheduler.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/errors.hpp"

namespace paceline {
namespace {

using Action = Ruling::Action;

auto asking_the_plugin(const auto& question) {
  try {
    return question();
  } catch (const std::exception& error) {
    throw running_error("the plugin failed: {}", error.what());
  }
}

}  // namespace

Scheduler::Scheduler(const Consistency& consistency, std::uint32_t workers, std::unique_ptr<Policy> policy)
    : in_rounds_(consistency.in_rounds),
      bound_(consistency.staleness),
      stretch_(consistency.stretch),
      quorum_(consistency.quorum),
      policy_(std::move(policy)),
      workers_(workers) {}

void Scheduler::restart(std::span<const Rank> members, Clock clock, bool have_read) {
  std::ranges::fill(workers_, Worker{});
  for (const Rank rank : members) {
    if (rank.value >= workers_.size()) workers_.resize(rank.value + 1);
    workers_[rank.value] = {.takes_part = true, .clock = clock, .next_read = clock + (have_read ? 1U : 0U)};
  }
  taking_part_ = members.size();
  waiting_.clear();
  waiting_.reserve(members.size());
  ruled_.reserve(members.size());
  highest_clock_ = clock;
  version_ = gathered_ = gatherers_ = 0;
  find(lowest_clock_);
  find(lowest_next_read_);
}

void Scheduler::find(Floor& floor) {
  floor.value = Clock{std::numeric_limits<std::uint64_t>::max()};
  for (std::size_t rank = 0; rank < workers_.size(); ++rank) {
    if (workers_[rank].takes_part && workers_[rank].*floor.field < floor.value) {
      floor = {floor.field, workers_[rank].*floor.field, rank};
    }
  }
  ++turn_;
}

void Scheduler::raise(Floor& floor, std::size_t risen) {
  if (risen != floor.holder) return;
  for (; floor.holder < workers_.size(); ++floor.holder) {
    if (workers_[floor.holder].takes_part && workers_[floor.holder].*floor.field == floor.value) return;
  }
  find(floor);
}

void Scheduler::withdraw(Rank worker) {
  if (takes_part(worker) && std::exchange(workers_[worker.value].pushed, false)) std::erase(waiting_, worker);
}

Scheduler::Position Scheduler::position(Rank worker) const {
  const Worker& state = workers_[worker.value];
  return {state.clock, state.gathered_at ? *state.gathered_at + 1 : 0};
}

void Scheduler::follow(Counts counts) {
  version_ = counts.version;
  gathered_ = counts.gathered;
  gatherers_ = counts.gatherers;
}

void Scheduler::follow(Rank worker, Position position) {
  if (!takes_part(worker)) return;
  workers_[worker.value].clock = position.clock;
  workers_[worker.value].gathered_at =
      position.gathered_at > 0 ? std::optional(position.gathered_at - 1) : std::nullopt;
  highest_clock_ = std::max(highest_clock_, position.clock);
}

void Scheduler::take_over() {
  for (Worker& state : workers_) {
    state.next_read = state.clock;
    state.read = version_;
  }
  find(lowest_clock_);
  find(lowest_next_read_);
}

void Scheduler::on_rest(Rank worker) {
  if (!takes_part(worker)) return;
  withdraw(worker);
  workers_[worker.value].takes_part = false;
  --taking_part_;
  raise(lowest_clock_, worker.value);
  raise(lowest_next_read_, worker.value);
}

void Scheduler::on_push(Rank worker, Version lowest_read, double seconds) {
  Worker& state = workers_[worker.value];
  check(state.takes_part && !state.pushed, "a worker has one push at a time");
  state.pushed = true;
  state.lowest_read = lowest_read;
  state.interval = seconds - state.pushed_at.value_or(seconds);
  state.pushed_at = seconds;
  waiting_.push_back(worker);
  if (state.next_read <= state.clock) {  // It went on without reading.
    state.next_read = state.clock + 1;
    raise(lowest_next_read_, worker.value);
  }
}

bool Scheduler::may_go(Rank worker) const {
  return !bound_ || workers_[worker.value].clock < lowest_next_read_.value + *bound_ + stretch_;
}

bool Scheduler::has_quorum() const {
  if (!quorum_) return false;
  return quorum_->distinct ? gatherers_ >= std::min<std::size_t>(quorum_->pushes, taking_part_)
                           : gathered_ >= quorum_->pushes;
}

std::optional<Ruling> Scheduler::take_ruling() {
  ruled_.clear();
  Ruling ruling;
  if (gathered_ > 0 && (taking_part_ == 0 || has_quorum())) {
    ruling.count = gathered_;
  } else if (in_rounds_) {
    // All have the same clock.
    if (waiting_.empty() || waiting_.size() < taking_part_ || !may_go(waiting_.front())) return std::nullopt;
    ruled_.swap(waiting_);
    std::ranges::sort(ruled_);
    ruling.count = static_cast<std::uint32_t>(ruled_.size());
  } else {
    const auto next = std::ranges::find_if(waiting_, [this](Rank worker) { return may_go(worker); });
    if (next == waiting_.end()) return std::nullopt;
    ruled_.push_back(*next);
    waiting_.erase(next);
    ruling = rule_on(ruled_.front());
  }
  for (const Rank worker : ruled_) end_clock(worker);
  if (ruling.action == Action::apply) {
    ++version_;
    gathered_ = gatherers_ = 0;
  }
  if (policy_ || (quorum_ && ruling.action == Action::apply)) ++turn_;
  ruling.pushes = ruled_;
  return ruling;
}

Ruling Scheduler::rule_on(Rank worker) {
  Worker& state = workers_[worker.value];
  Ruling ruling{.count = gathered_ + 1, .staleness = version_ - state.read};
  if (policy_) {
    const Policy::Push push{worker.value,
                            state.clock.value,
                            ruling.staleness,
                            gathered_,
                            static_cast<std::uint32_t>(taking_part_),
                            state.pushed_at.value_or(0)};
    const auto decision = asking_the_plugin([&] { return policy_->on_push(push); });
    if (!(decision.weight >= 0 && std::isfinite(decision.weight)) || decision.action > Action::drop) {
      throw running_error("the plugin gave a weight of {} or an unknown action", decision.weight);
    }
    ruling.action = decision.action;
    ruling.weight = decision.weight;
  } else if (quorum_) {
    ruling.action = quorum_->drops_late && state.lowest_read != version_ ? Action::drop : Action::gather;
  }
  if (ruling.action != Action::gather) return ruling;
  ++gathered_;
  if (std::exchange(state.gathered_at, version_) != version_) ++gatherers_;
  if (has_quorum()) ruling.action = Action::apply;
  return ruling;
}

void Scheduler::end_clock(Rank worker) {
  Worker& state = workers_[worker.value];
  state.pushed = false;
  state.clock = state.clock + 1;
  highest_clock_ = std::max(highest_clock_, state.clock);
  raise(lowest_clock_, worker.value);
  if (stretch_ > 0) stretch_for(state);
}

// The fastest worker gets as many further steps as will end nearest to a push of the slowest, if both keep their pace.
void Scheduler::stretch_for(Worker& state) const {
  if (state.extra_reads > 0) --state.extra_reads;
  if (state.extra_reads > 0 || state.clock < highest_clock_ || state.clock <= lowest_clock_.value + bound_.value_or(0))
    return;
  const Worker& slowest = workers_[lowest_clock_.holder];
  if (!(state.interval > 0 && slowest.interval > 0)) return;
  double least_wait = std::numeric_limits<double>::infinity();
  for (std::uint32_t steps = 0; steps <= stretch_; ++steps) {
    const double ahead = state.pushed_at.value_or(0) + steps * state.interval - slowest.pushed_at.value_or(0);
    const double slow_steps = std::clamp(std::round(ahead / slowest.interval), 1.0, stretch_ + 1.0);
    const double wait = std::abs(slow_steps * slowest.interval - ahead);
    if (wait >= least_wait) continue;
    least_wait = wait;
    state.extra_reads = steps;
  }
}

Verdict Scheduler::judge_read(Rank worker) const {
  const Worker& state = workers_[worker.value];
  const auto lead = state.clock.value - lowest_clock_.value.value;
  if (state.pushed || (bound_ && lead > std::uint64_t{*bound_} + (state.extra_reads > 0 ? stretch_ : 0))) {
    return Verdict::hold;
  }
  if (quorum_ && quorum_->distinct && state.gathered_at == version_ && state.lowest_read == version_)
    return Verdict::hold;
  if (policy_ && lead > 0 &&
      !asking_the_plugin([&] { return policy_->may_read({worker.value, state.clock.value, lead}); })) {
    return Verdict::hold;
  }
  return is_too_new_for(worker) ? Verdict::keep : Verdict::answer;
}

std::uint64_t Scheduler::on_read(Rank worker) {
  Worker& state = workers_[worker.value];
  state.read = version_;
  state.next_read = state.clock + 1;
  raise(lowest_next_read_, worker.value);
  return state.clock.value - lowest_clock_.value.value;
}

}  // namespace paceline
