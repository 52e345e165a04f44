#include "report/history.hpp"

#include <algorithm>

namespace paceline {
namespace {

using PauseKind = RoleLog::Pause::Kind;

constexpr auto any_clock = std::numeric_limits<std::int64_t>::max();
// A worker that has waited through more of the others' pushes was not waiting for one before them.
constexpr std::ptrdiff_t max_arrivals_in_a_pause = 16'384;
// By how many of all workers' pushes the logging of one can lag.
constexpr std::ptrdiff_t max_late_arrivals = 64;

bool is_work(const RoleLog::Pause& pause) { return pause.kind != PauseKind::cut; }

Microseconds start_of(const RoleLog::Pause& pause) { return pause.begin - pause.compute - pause.reads; }

// The latest of the others' pushes that the plan makes this step or pull wait for.
std::int64_t needed_clock(const RoleLog::Pause& pause, const RoleLog::Plan& plan) {
  if (!plan.bound) return any_clock;
  return static_cast<std::int64_t>(pause.clock) - *plan.bound - (pause.kind == PauseKind::pull ? 1 : 0);
}

}  // namespace

History::History(std::vector<RoleLog> logs) : logs_(std::move(logs)) {
  for (const RoleLog& log : logs_) {
    if (attempts_.empty() || log.begin > attempts_.back().end) {
      attempts_.push_back({log.begin, Microseconds::max(), log.end});
    }
    Attempt& attempt = attempts_.back();
    attempt.end = std::max(attempt.end, log.end);
    for (const auto& pause : log.pauses) {
      if (is_work(pause)) attempt.first_step = std::min(attempt.first_step, start_of(pause));
      const Arrival arrival{pause.begin, static_cast<std::int64_t>(pause.clock), Rank{log.rank}, start_of(pause)};
      if (pause.kind == PauseKind::step) pushes_[pause.table].push_back(arrival);
      if (pause.kind == PauseKind::cut) cuts_.push_back(arrival);
    }
    for (const auto& mark : log.marks) {
      if (mark.evicted) evictions_.push_back({mark.at, 0, *mark.evicted});
    }
  }
  Microseconds start{};
  for (Attempt& attempt : attempts_) {
    attempt.first_step = std::min(attempt.first_step, attempt.end);
    attempt.start = start;
    start += attempt.end - attempt.first_step;
  }
  for (auto& [table, arrivals] : pushes_) std::ranges::sort(arrivals, {}, &Arrival::at);
  std::ranges::sort(cuts_, {}, &Arrival::at);
  std::ranges::sort(evictions_, {}, &Arrival::at);
}

Microseconds History::time_of(Microseconds logged) const {
  const auto next = std::ranges::upper_bound(attempts_, logged, {}, &Attempt::begin);
  if (next == attempts_.begin()) return {};
  const Attempt& attempt = *std::prev(next);
  return attempt.start + std::clamp(logged, attempt.first_step, attempt.end) - attempt.first_step;
}

std::size_t History::attempt_of(const RoleLog& log) const {
  return static_cast<std::size_t>(std::ranges::upper_bound(attempts_, log.begin, {}, &Attempt::begin) -
                                  attempts_.begin());
}

std::vector<Microseconds> History::resumptions() const {
  std::vector<Microseconds> times;
  for (const Attempt& attempt : attempts_) {
    if (attempt.start.count() > 0 && attempt.first_step < attempt.end) times.push_back(attempt.start);
  }
  return times;
}

// Chunks leave during the pass, so a worker that then loses its core logs a push after others have had their answers.
void History::find_late_logged(Stretch& stretch, const Arrivals& pushes, std::int64_t latest_clock) {
  const auto first = std::ranges::upper_bound(pushes, stretch.end, {}, &Arrival::at);
  const auto last = first + std::min(pushes.end() - first, max_late_arrivals);
  const auto late = std::find_if(first, last, [&](const Arrival& push) {
    return push.worker != Rank{stretch.log.rank} && push.clock <= latest_clock && push.step_began < stretch.end;
  });
  if (late == last) return;
  stretch.released = stretch.end;
  stretch.awaited = late->worker;
}

// A worker waits until the last push that it needs has been made, and the rest of its pause is communication.
void History::find_awaited(Stretch& stretch) const {
  const Rank self{stretch.log.rank};
  const auto look_among = [&](const Arrivals& arrivals, std::int64_t latest_clock) {
    auto next = std::ranges::upper_bound(arrivals, stretch.end, {}, &Arrival::at);
    const auto first = next - std::min(next - arrivals.begin(), max_arrivals_in_a_pause);
    while (next != first && (--next)->at > stretch.released) {
      if (next->worker == self || next->clock > latest_clock) continue;
      stretch.released = next->at;
      stretch.awaited = next->worker;
      return true;
    }
    return false;
  };
  const RoleLog::Pause& pause = stretch.pause;
  const RoleLog::Plan& plan = stretch.log.plans[pause.plan];
  if (pause.kind == PauseKind::cut) look_among(cuts_, any_clock);
  if (pause.kind != PauseKind::cut && !plan.waits) return;
  if (is_work(pause) && pushes_.contains(pause.table)) {
    look_among(pushes_.at(pause.table), needed_clock(pause, plan));
    if (plan.bound) find_late_logged(stretch, pushes_.at(pause.table), needed_clock(pause, plan));
  }
  stretch.awaits_eviction = look_among(evictions_, any_clock);
}

void History::for_each_stretch(const std::function<void(const Stretch&)>& visit) const {
  for (const RoleLog& log : logs_) {
    const auto first = std::ranges::find_if(log.pauses, is_work);
    if (first == log.pauses.end()) continue;
    const auto last = std::find_if(log.pauses.rbegin(), log.pauses.rend(), is_work).base();
    // The pauses of several tables may overlap, and no moment counts twice.
    auto covered = start_of(*first);
    for (auto pause = first; pause != last; ++pause) {
      const auto paused = std::max(covered, pause->begin);
      Stretch stretch{log, *pause, covered, paused, paused, std::max(paused, pause->end)};
      covered = stretch.end;
      find_awaited(stretch);
      for (auto* time : {&stretch.begin, &stretch.paused, &stretch.released, &stretch.end}) *time = time_of(*time);
      visit(stretch);
    }
  }
}

}  // namespace paceline
