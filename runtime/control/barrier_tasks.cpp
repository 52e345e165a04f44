// What the workers do at a barrier, one task in each view.

#include <ranges>
#include <tuple>

#include "runtime/control/placement.hpp"
#include "runtime/wire/layout.hpp"

namespace paceline {
namespace {

using Arrivals = std::map<Rank, Arrival>;
using Barrier = JobState::Barrier;
using Ring = JobState::Ring;

bool any(const Arrivals& arrivals, bool Arrival::* flag) {
  return std::ranges::any_of(arrivals | std::views::values, flag);
}

// On a broken ring, those who are a step ahead take that step again, so that all keep making the same calls.
void level_clocks(JobState& job, const Arrivals& arrivals) {
  const bool all_leave = std::ranges::all_of(arrivals | std::views::values, &Arrival::is_leaving);
  const bool is_in_step = std::ranges::any_of(arrivals | std::views::values,
                                              [](const Arrival& each) { return each.repairs && !each.is_leaving; });
  const auto counts = [all_leave](const auto& entry) { return all_leave || !entry.second.is_leaving; };
  for (std::uint32_t table = 0; table < job.tables.size(); ++table) {
    const auto clock_of = [table](const auto& entry) { return entry.second.clocks[table]; };
    const auto [least, most] =
        std::ranges::minmax(arrivals | std::views::filter(counts) | std::views::transform(clock_of));
    const Consistency& consistency = job.plan_of(table).consistency;
    job.view.clocks[table] = job.view.repairs && consistency.on_ring && consistency.in_rounds ? least : most;
    // A survivor that had finished the ring's step may have pushed on shards since, where nobody waited for the others.
    if (!is_in_step || consistency.on_ring || !consistency.in_rounds || least == most) continue;
    throw resumable_error("the ring lost a worker just as some had gone on to table '{}', so the rest are out of step",
                          job.tables[table].name);
  }
}

void add_table(JobState& job, const Arrivals& arrivals) {
  const Rank first = arrivals.begin()->first;
  std::optional<TableSpec> table = arrivals.begin()->second.new_table;
  std::optional<LinkSpeed> speed;
  for (const auto& [rank, arrival] : arrivals) {
    if (arrival.new_table.has_value() != table.has_value()) {
      throw input_error("of workers {} and {}, only one declares a table here; all must make the same calls",
                        first.value, rank.value);
    }
    if (arrival.new_table && table) require_same(*table, first, *arrival.new_table, rank);
    if (arrival.link_speed) speed = arrival.link_speed;
  }
  if (!table) return;
  // The busiest link carries a flow for each worker, or for each shard.
  if (speed) fit_to_link(*table, *speed, std::max<std::size_t>(job.view.members.size(), job.view.partitions.count));
  job.view.new_table = table;
  job.view.clocks.emplace_back();
  job.tables.push_back(std::move(*table));
}

void find_diverged(View& view, const Arrivals& arrivals) {
  GossipSamples all;
  for (const Arrival& arrival : arrivals | std::views::values) {
    for (const auto& [table, by_rank] : arrival.gossip_samples) {
      for (const auto& [rank, samples] : by_rank) all[table][rank] = std::max(all[table][rank], samples);
    }
  }
  view.diverged.clear();
  for (const auto& [table, by_rank] : all) {
    for (const auto samples : by_rank | std::views::values) view.diverged[table] += samples;
  }
}

Barrier begin_barrier(JobState& job, Arrivals& arrivals) {
  View& view = job.view;
  view.repairs = any(arrivals, &Arrival::repairs);
  view.cut_due = !std::ranges::all_of(arrivals | std::views::values, &Arrival::repairs);
  level_clocks(job, arrivals);
  find_diverged(view, arrivals);
  Barrier barrier;
  if (!view.diverged.empty()) barrier.tasks.insert(Task::close);
  if (view.repairs) return barrier;
  barrier.tasks.insert(Task::read);
  job.reduction = {std::vector<std::string>(view.workers)};
  for (auto& [rank, arrival] : arrivals) {
    job.reduction.states[rank.value] = std::move(arrival.state);
    if (arrival.wants_states) job.wanting_states.insert(rank);
    if (!barrier.replan) barrier.replan = arrival.replan;
  }
  add_table(job, arrivals);
  if (view.new_table) barrier.tasks.insert(Task::open);
  if (any(arrivals, &Arrival::loads)) barrier.tasks.insert(Task::load);
  // Only at a cut that does nothing else to the tables, and when the new partitions can have their backups.
  if (!view.new_table && !barrier.tasks.contains(Task::load) && !barrier.replan && !job.asked_for_spare)
    barrier.repartitions = std::exchange(job.is_repartition_due, false) && has_a_shard_that_stays(job);
  return barrier;
}

void finish_task(JobState& job, Barrier& barrier) {
  View& view = job.view;
  if (view.loader && !job.is_member(*view.loader)) return;
  barrier.tasks.erase(view.task);
  if (view.task != Task::restore) return;
  if (const auto old = std::exchange(view.old_partitions, std::nullopt)) drop_partitions(job, *old);
  view.replanned.reset();
}

void begin_close(JobState& job, Barrier& barrier) {
  View& view = job.view;
  job.ring = Ring::none;
  barrier.tasks.insert({Task::open, Task::restore});
  if (std::exchange(barrier.repartitions, false)) {
    view.old_partitions = view.partitions;
    add_partitions(job);
  }
  if (auto replan = std::exchange(barrier.replan, std::nullopt)) {
    replan->since = view.epoch;
    view.replanned = replan->table;
    std::erase_if(view.replans, [&](const Replan& older) { return older.table == replan->table; });
    view.replans.push_back(*replan);
  }
}

void begin_open(JobState& job, const Arrivals& arrivals) {
  std::set<std::string_view> hosts;
  for (const auto& [rank, arrival] : arrivals) {
    if (arrival.host_slot) hosts.insert((job.view.hosts[rank] = *arrival.host_slot).host);
  }
  if (hosts.size() < 2 || hosts.size() == job.view.hosts.size()) job.view.hosts.clear();
  for (std::uint32_t table = 0; table < job.tables.size(); ++table) {
    if (!job.plan_of(table).consistency.on_ring || std::exchange(job.ring, Ring::whole) != Ring::none) continue;
    job.ring_opened = job.view.epoch;
    job.ring_members = job.view.members;
  }
}

void choose_survivor(JobState& job, const Arrivals& arrivals) {
  std::tuple<Clock, bool, std::uint64_t, std::uint64_t> best;
  for (const auto& [rank, arrival] : arrivals) {
    if (!arrival.copy) continue;
    const CopyStatus& copy = *arrival.copy;
    const std::tuple merit{copy.clock, !copy.writer || job.is_member(*copy.writer), copy.chunks, copy.samples};
    if (job.view.loader && merit <= best) continue;
    best = merit;
    job.view.loader = rank;
    job.view.furthest = copy.clock;
  }
  if (!job.view.loader) throw running_error("every worker that held a table's weights is lost; run the job again");
}

void choose_loader(View& view, const Arrivals& arrivals) {
  const auto found = std::ranges::find_if(arrivals, [](const auto& entry) { return entry.second.loads; });
  if (found == arrivals.end()) {
    throw running_error("the worker that was loading a snapshot is lost, and no other brought one; run the job again");
  }
  view.loader = found->first;
  if (found->second.loaded_clocks.size() == view.clocks.size()) view.clocks = found->second.loaded_clocks;
}

}  // namespace

void advance_barrier(JobState& job, Arrivals arrivals, bool has_new_member) {
  View& view = job.view;
  const bool is_disturbed = job.ring > Ring::whole;
  view.epoch = view.epoch + 1;
  view.new_table.reset();
  view.hosts.clear();
  if (auto* under_way = std::get_if<Barrier>(&job.operation)) {
    if (!is_disturbed && !any(arrivals, &Arrival::retries)) finish_task(job, *under_way);
  } else {
    job.operation = begin_barrier(job, arrivals);
  }
  auto& barrier = std::get<Barrier>(job.operation);
  if (is_disturbed || barrier.replan || barrier.repartitions || (has_new_member && job.ring == Ring::whole))
    barrier.tasks.insert(Task::close);
  if (has_new_member) barrier.tasks.insert(Task::open);
  view.loader.reset();
  view.task = barrier.tasks.empty() ? Task::resume : *barrier.tasks.begin();
  if (view.task <= Task::open) barrier.tasks.erase(view.task);  // A loss in these has them both set again.
  if (view.task == Task::close) begin_close(job, barrier);
  if (view.task == Task::open) begin_open(job, arrivals);
  if (view.task == Task::restore) choose_survivor(job, arrivals);
  if (view.task == Task::load) choose_loader(view, arrivals);
  if (view.task == Task::resume) job.operation = JobState::Training();
}

}  // namespace paceline
