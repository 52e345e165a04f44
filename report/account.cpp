#include "report/account.hpp"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include <fmt/format.h>

namespace paceline {
namespace {

constexpr std::size_t max_points = 200;
constexpr std::size_t max_rate_points = 100;
constexpr std::size_t max_curves = 24;
constexpr std::size_t max_facts = 100;

double seconds_in(Microseconds time) { return std::chrono::duration<double>(time).count(); }

// The first with at least half as many steps as any, since later ones tend to serve it.
std::uint16_t main_table(const History& history) {
  std::map<std::uint16_t, std::uint64_t> steps{{0, 0}};
  for (const RoleLog& log : history.logs()) {
    for (const auto& pause : log.pauses) steps[pause.table] += pause.kind == RoleLog::Pause::Kind::step ? 1 : 0;
  }
  const auto most = std::ranges::max_element(steps, {}, [](const auto& entry) { return entry.second; })->second;
  return std::ranges::find_if(steps, [most](const auto& entry) { return 2 * entry.second >= most; })->first;
}

// Plans change at cuts, so all workers agree on their order.
std::vector<Account::Period> periods_of(const History& history, std::uint16_t table) {
  std::vector<Account::Period> periods;
  for (const RoleLog& log : history.logs()) {
    std::optional<std::uint32_t> plan;
    for (const auto& pause : log.pauses) {
      if (pause.kind == RoleLog::Pause::Kind::cut || pause.table != table) continue;
      if (std::exchange(plan, pause.plan) == pause.plan) continue;
      periods.push_back({log.plans[pause.plan], history.time_of(pause.begin - pause.compute - pause.reads)});
    }
  }
  std::ranges::stable_sort(periods, {}, &Account::Period::begin);
  const auto repeats = std::ranges::unique(
      periods, {}, [](const Account::Period& period) { return std::tie(period.plan.mode, period.plan.bound); });
  periods.erase(repeats.begin(), repeats.end());
  return periods;
}

// Returns when the pushes to `table` ended.
std::vector<Microseconds> add_up_time(const History& history, std::uint16_t table, Account& account) {
  std::vector<Microseconds> pushes;
  history.for_each_stretch([&](const Stretch& stretch) {
    const RoleLog::Pause& pause = stretch.pause;
    const auto reads = std::min(pause.reads, stretch.paused - stretch.begin);
    const TimeSplit time{stretch.paused - stretch.begin - reads, stretch.end - stretch.released + reads,
                         stretch.released - stretch.paused};
    Account::Worker& worker = account.workers[Rank{stretch.log.rank}];
    worker.time += time;
    account.time += time;
    account.length = std::max(account.length, stretch.end);
    const auto next = std::ranges::upper_bound(account.periods, stretch.paused, {}, &Account::Period::begin);
    if (next != account.periods.begin()) std::prev(next)->time += time;
    if (time.waiting.count() > 0) {
      if (pause.kind == RoleLog::Pause::Kind::cut) account.waiting_at_cuts += time.waiting;
      worker.waited_for[stretch.awaited] += time.waiting;
      (stretch.awaits_eviction ? account.awaiting_evictions : account.workers[stretch.awaited].held_others) +=
          time.waiting;
    }
    if (pause.table != table) return;
    if (pause.staleness) ++account.reads_by_staleness[*pause.staleness];
    if (pause.kind != RoleLog::Pause::Kind::step) return;
    ++worker.pushes;
    pushes.push_back(stretch.end);
  });
  return pushes;
}

bool applies_stale_pushes(const RoleLog::Plan& plan) {
  return plan.mode != "bsp" && plan.mode != "allreduce" && plan.mode != "k-sync" && plan.mode != "k-batch-sync";
}

// A push counts when it is made, and a read when it ends. A cut is a read too.
void count_missed_pushes(const History& history, std::uint16_t table, Account& account) {
  using Kind = RoleLog::Pause::Kind;
  std::vector<Microseconds> pushes;
  for (const RoleLog& log : history.logs()) {
    for (const auto& pause : log.pauses) {
      if (pause.kind == Kind::step && pause.table == table && pause.samples > 0) pushes.push_back(pause.begin);
    }
  }
  std::ranges::sort(pushes);
  for (const RoleLog& log : history.logs()) {
    std::optional<Microseconds> read;
    for (const auto& pause : log.pauses) {
      if (pause.kind != Kind::cut && pause.table != table) continue;
      if (pause.kind == Kind::step && pause.samples > 0 && read && applies_stale_pushes(log.plans[pause.plan])) {
        const auto between = std::ranges::lower_bound(pushes, pause.begin) - std::ranges::upper_bound(pushes, *read);
        const auto missed = static_cast<std::uint64_t>(std::max<std::ptrdiff_t>(between, 0));
        Account::Worker& worker = account.workers[Rank{log.rank}];
        worker.pushes_missed += missed;
        worker.pushes_missed_when_very_stale += missed > very_stale ? missed : 0;
        worker.most_pushes_missed = std::max(worker.most_pushes_missed, missed);
      }
      if (pause.kind == Kind::cut || pause.staleness) read = pause.end;
    }
  }
}

std::vector<Account::Point> rates_of(const std::vector<Microseconds>& times, const Account& account) {
  if (times.empty() || account.length.count() == 0) return {};
  // With fewer steps of each worker in one, the curve would only show where the edges fall.
  const auto slices = std::clamp<std::size_t>(times.size() / (8 * account.workers.size()), 1, max_rate_points);
  const double width = seconds_in(account.length) / static_cast<double>(slices);
  std::vector<Account::Point> points(slices);
  for (std::size_t slice = 0; slice < slices; ++slice)
    points[slice].seconds = (static_cast<double>(slice) + 0.5) * width;
  for (const auto time : times) {
    points[std::min(static_cast<std::size_t>(seconds_in(time) / width), slices - 1)].value += 1 / width;
  }
  return points;
}

std::vector<Account::Point> thinned(std::span<const Account::Point> points) {
  const auto each = (points.size() + max_points - 1) / max_points;
  std::vector<Account::Point> means;
  for (std::size_t start = 0; start < points.size(); start += each) {
    const auto group = points.subspan(start, std::min(each, points.size() - start));
    const auto count = static_cast<double>(group.size());
    Account::Point& mean = means.emplace_back();
    for (const auto& point : group) {
      mean = {mean.seconds + point.seconds / count, mean.samples + point.samples / count,
              mean.value + point.value / count};
    }
  }
  return means;
}

std::vector<Account::Curve> curves_of(const History& history) {
  std::vector<Account::Curve> curves;
  for (const RoleLog& log : history.logs()) {
    for (const auto& metric : log.metrics) {
      auto curve = std::ranges::find(curves, metric.name, &Account::Curve::name);
      if (curve == curves.end() && curves.size() == max_curves) continue;
      if (curve == curves.end()) curve = curves.insert(curve, {metric.name});
      curve->points.push_back({seconds_in(history.time_of(metric.at)), static_cast<double>(metric.samples),
                               std::clamp(metric.value, -1e300, 1e300)});
    }
  }
  for (auto& curve : curves) {
    std::ranges::stable_sort(curve.points, {}, &Account::Point::seconds);
    curve.last = curve.points.back().value;
    curve.points = thinned(curve.points);
  }
  return curves;
}

Account::Mark::Kind kind_of_mark(std::string_view text) {
  if (text.starts_with("switch")) return Account::Mark::Kind::change;
  if (text.starts_with("lost ")) return Account::Mark::Kind::loss;
  return text.starts_with("checkpoint") ? Account::Mark::Kind::checkpoint : Account::Mark::Kind::other;
}

void add_marks(const History& history, Account& account) {
  using Kind = Account::Mark::Kind;
  // Every role notes an eviction or a failure, and a resumed job uses the ranks again.
  std::set<std::pair<std::size_t, Rank>> evictions;
  std::set<std::size_t> failures;
  for (const RoleLog& log : history.logs()) {
    const auto attempt = history.attempt_of(log);
    if (log.failure && failures.insert(attempt).second) {
      account.marks.push_back({history.time_of(log.failure->at), Kind::loss, log.failure->text});
      if (attempt == history.attempt_of(history.logs().back())) {
        account.failure = log.failure->text;
      } else {
        account.earlier_failures.push_back(log.failure->text);
      }
    }
    for (const auto& mark : log.marks) {
      const auto at = history.time_of(mark.at);
      if (!mark.evicted) account.marks.push_back({at, kind_of_mark(mark.text), mark.text});
      // A shard that notes one may itself be the one that is dropped.
      if (!mark.evicted || log.role == "shard" || !evictions.emplace(attempt, *mark.evicted).second) continue;
      account.workers[*mark.evicted].is_lost = true;
      account.marks.push_back({at, Kind::loss, mark.text});
    }
  }
  for (const auto at : history.resumptions()) account.marks.push_back({at, Kind::other, "resumed"});
  // A program that marks its own switches can say more about them.
  if (std::ranges::count(account.marks, Kind::change, &Account::Mark::kind) == 0) {
    for (std::size_t index = 1; index < account.periods.size(); ++index) {
      const auto& period = account.periods[index];
      account.marks.push_back({period.begin, Kind::change, "switch to " + period.plan.mode});
    }
  }
  std::ranges::stable_sort(account.marks, {}, &Account::Mark::at);
}

// The coordinator stalls too when the whole job is suspended, which is no shard's fault.
void add_frozen_shards(const History& history, Account& account) {
  std::vector<RoleLog::Stall> suspensions;
  for (const RoleLog& log : history.logs()) {
    if (log.role == "coordinator") std::ranges::copy(log.stalls, std::back_inserter(suspensions));
  }
  std::ranges::sort(suspensions, {}, &RoleLog::Stall::end);
  for (const RoleLog& log : history.logs()) {
    if (log.role != "shard" || log.thread != 0) continue;
    for (const auto& stall : log.stalls) {
      const auto middle = stall.begin + (stall.end - stall.begin) / 2;
      const auto suspension = std::ranges::lower_bound(suspensions, middle, {}, &RoleLog::Stall::end);
      const auto length = history.time_of(stall.end) - history.time_of(stall.begin);
      if (length.count() <= 0 || (suspension != suspensions.end() && suspension->begin <= middle)) continue;
      account.shards[log.rank].frozen += length;
      account.marks.push_back(
          {history.time_of(stall.begin), Account::Mark::Kind::loss, fmt::format("shard {} froze", log.rank)});
    }
  }
}

void add_role(const RoleLog& log, Account& account) {
  account.refusals += log.refusals;
  account.bad_lines += log.bad_lines;
  if (account.first_fault.empty()) account.first_fault = log.first_fault;
  if (log.role == "worker") account.workers[Rank{log.rank}].host = log.host;
  if (log.role == "worker") account.hosts[log.host].cores = std::max(account.hosts[log.host].cores, log.cores);
  if (log.role == "shard" && !log.traffic.empty()) {
    Account::Shard& shard = account.shards[log.rank];
    shard.host = log.host;
    shard.bytes_in += static_cast<double>(log.traffic.back().bytes_in);
    shard.bytes_out += static_cast<double>(log.traffic.back().bytes_out);
  }
  for (const auto& fact : log.facts) {
    const auto known = std::ranges::find(account.facts, fact.first, [](const auto& each) { return each.first; });
    if (known != account.facts.end()) *known = fact;
    if (known == account.facts.end() && account.facts.size() < max_facts) account.facts.push_back(fact);
  }
}

}  // namespace

Account account_of(const History& history, std::string name) {
  const auto table = main_table(history);
  Account account{.name = std::move(name), .periods = periods_of(history, table), .curves = curves_of(history)};
  for (const RoleLog& log : history.logs()) add_role(log, account);
  for (const auto& [rank, worker] : account.workers) ++account.hosts[worker.host].workers;
  for (const RoleLog& log : history.logs()) {
    account.unlogged_workers = std::max(
        account.unlogged_workers, log.most_workers - std::min<std::size_t>(log.most_workers, account.workers.size()));
  }
  const auto pushes = add_up_time(history, table, account);
  account.pushes_per_second = rates_of(pushes, account);
  count_missed_pushes(history, table, account);
  add_frozen_shards(history, account);
  add_marks(history, account);
  return account;
}

}  // namespace paceline
