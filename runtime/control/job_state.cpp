#include "runtime/control/job_state.hpp"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "runtime/wire/link_probe.hpp"

namespace paceline {

Agenda::Agenda(std::uint32_t workers, std::vector<std::string> shards, std::uint32_t shard_threads)
    : view_{.epoch = {1}, .workers = workers, .shards = std::move(shards), .shard_threads = shard_threads} {
  for (std::uint32_t rank = 0; rank < workers; ++rank) view_.members.push_back(Rank{rank});
}

bool Agenda::is_member(Rank rank) const { return std::ranges::binary_search(view_.members, rank); }

bool Agenda::admits_at(const Arrivals& arrivals) const {
  return view_.task == Task::resume &&
         std::ranges::none_of(arrivals, [](const auto& entry) { return entry.second.mends || entry.second.new_table; });
}

void Agenda::admit(Rank rank) {
  view_.members.insert(std::ranges::upper_bound(view_.members, rank), rank);
  view_.workers = std::max(view_.workers, rank.value + 1);
  must_open_ = true;
  ring_grows_ = ring_ == Ring::whole;
}

void Agenda::remove(Rank rank, bool lost) {
  std::erase(view_.members, rank);
  view_.lost += lost ? 1 : 0;
  if (ring_ == Ring::whole) ring_ = Ring::broken;
}

void Agenda::replace_shard(std::uint32_t rank, std::string address) {
  view_.shards[rank] = std::move(address);
  view_.rebuilding = must_rebuild_ = true;
  must_load_ |= has_loaded_;  // No worker need have a copy of that yet.
  must_deposit_ |= view_.task == Task::read && needs_deposits_;
}

bool Agenda::break_ring() {
  if (ring_ == Ring::none) return false;
  ring_ = Ring::broken;
  return !std::exchange(break_told_, true);
}

bool Agenda::ring_stands_since(Epoch epoch) const {
  return ring_ != Ring::none && !break_told_ && epoch >= ring_opened_;
}

void Agenda::advance(Arrivals arrivals) {
  view_.epoch = view_.epoch + 1;
  view_.new_table.reset();
  view_.states.clear();
  view_.addresses.clear();
  if (view_.task == Task::resume) {
    begin(arrivals);
  } else {
    tick_off();
  }
  view_.task = next_task();
  view_.loader.reset();
  prepare(arrivals);
}

void Agenda::begin(Arrivals& arrivals) {
  const auto any = [&](bool Arrival::* flag) { return std::ranges::any_of(arrivals | std::views::values, flag); };
  view_.mending = any(&Arrival::mends);
  view_.cut_due = !std::ranges::all_of(arrivals | std::views::values, &Arrival::mends);
  view_.copies_out = any(&Arrival::copies_out);
  // On a broken ring, those who are a step ahead take that step again, so that all keep making the same calls.
  view_.clocks = arrivals.begin()->second.clocks;
  for (std::uint32_t table = 0; table < tables_.size(); ++table) {
    const bool goes_back = view_.mending && plan_of(table).consistency.on_ring;
    for (const auto& [rank, arrival] : arrivals) {
      const auto [least, most] = std::minmax(view_.clocks[table], arrival.clocks[table]);
      view_.clocks[table] = goes_back ? least : most;
    }
  }
  if (view_.mending) return require_same_rounds(arrivals);

  view_.states.resize(view_.workers);
  for (auto& [rank, arrival] : arrivals) view_.states[rank.value] = std::move(arrival.state);
  add_table(arrivals);
  for (const auto& [rank, arrival] : arrivals) {
    if (!replan_) replan_ = arrival.replan;
  }
  if (replan_) view_.replanned = replan_->table;
  must_load_ = any(&Arrival::loads);
  // What is loaded is on the shards already.
  must_deposit_ = needs_deposits_ =
      view_.copies_out && !must_load_ &&
      std::ranges::any_of(tables_, [](const TableSpec& table) { return is_compressed(table.plan); });
  must_read_ = true;
}

void Agenda::add_table(const Arrivals& arrivals) {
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
  if (speed) fit_to_link(*table, *speed, std::max(view_.members.size(), view_.shards.size()));
  view_.new_table = table;
  view_.clocks.emplace_back();
  tables_.push_back(std::move(*table));
  must_open_ = true;
}

const Plan& Agenda::plan_of(std::uint32_t table) const {
  const auto replan = std::ranges::find(view_.replans, table, &Replan::table);
  return replan != view_.replans.end() ? replan->plan : tables_[table].plan;
}

// A survivor that had finished the ring's step may have pushed on shards since, where nobody waited for the others.
void Agenda::require_same_rounds(const Arrivals& arrivals) const {
  for (std::uint32_t table = 0; table < tables_.size(); ++table) {
    const Consistency& consistency = plan_of(table).consistency;
    const auto is_behind = [&](const Arrival& arrival) { return arrival.clocks[table] < view_.clocks[table]; };
    if (consistency.on_ring || !consistency.in_rounds || std::ranges::none_of(arrivals | std::views::values, is_behind))
      continue;
    throw running_error(
        "the ring lost a worker just as some had gone on to table '{}', so the rest are out of step; resume from a "
        "checkpoint",
        tables_[table].name);
  }
}

bool Agenda::needs_ring() const {
  for (std::uint32_t table = 0; table < tables_.size(); ++table) {
    if (plan_of(table).consistency.on_ring) return true;
  }
  return false;
}

void Agenda::tick_off() {
  if (ring_ == Ring::broken || must_rebuild_) return;
  const bool has_loader = is_member(view_.loader.value_or(Rank{}));
  if (view_.task == Task::restore && has_loader) {
    must_restore_ = view_.rebuilding = false;
    view_.replanned.reset();
  }
  if (view_.task == Task::load && has_loader) has_loaded_ = std::exchange(must_load_, false);
  if (view_.task == Task::deposit) must_deposit_ = false;
  if (view_.task == Task::read) must_read_ = has_loaded_ = false;
}

Task Agenda::next_task() const {
  if (replan_ && view_.task == Task::resume) return Task::keep;
  if (ring_ == Ring::broken || must_rebuild_ || view_.task == Task::keep) return Task::dismantle;
  if (ring_grows_) return Task::keep;
  if (must_open_) return Task::open;
  if (must_restore_) return Task::restore;
  if (must_load_) return Task::load;
  if (must_deposit_) return Task::deposit;
  return must_read_ ? Task::read : Task::resume;
}

void Agenda::prepare(const Arrivals& arrivals) {
  if (view_.task == Task::dismantle) {
    ring_ = Ring::none;
    break_told_ = ring_grows_ = must_rebuild_ = false;
    must_open_ = must_restore_ = true;
    if (auto replan = std::exchange(replan_, std::nullopt)) {
      replan->since = view_.epoch;
      std::erase_if(view_.replans, [&](const Replan& older) { return older.table == replan->table; });
      view_.replans.push_back(*replan);
    }
  } else if (view_.task == Task::open) {
    must_open_ = false;
    if (!needs_ring()) return;
    if (std::exchange(ring_, Ring::whole) == Ring::none) ring_opened_ = view_.epoch;
    view_.addresses.resize(view_.workers);
    for (const auto& [rank, arrival] : arrivals) view_.addresses[rank.value] = arrival.address;
  } else if (view_.task == Task::restore) {
    choose_survivor(arrivals);
  } else if (view_.task == Task::load) {
    choose_loader(arrivals);
  }
}

void Agenda::choose_survivor(const Arrivals& arrivals) {
  std::tuple<bool, Clock, bool, std::uint64_t, std::uint64_t> best;
  for (const auto& [rank, arrival] : arrivals) {
    if (!arrival.standing) continue;
    const CopyStatus& standing = *arrival.standing;
    const bool untorn = !standing.writer || is_member(*standing.writer);
    const std::tuple merit{standing.has_rule_state, standing.clock, untorn, standing.chunks, standing.samples};
    if (view_.loader && merit <= best) continue;
    best = merit;
    view_.loader = rank;
    view_.furthest = standing.clock;
  }
  if (!view_.loader) throw running_error("every worker that held a table's weights is lost; run the job again");
}

void Agenda::choose_loader(const Arrivals& arrivals) {
  const auto found = std::ranges::find_if(arrivals, [](const auto& entry) { return entry.second.loads; });
  if (found == arrivals.end()) {
    throw running_error("the worker that was loading a snapshot is lost, and no other brought one; run the job again");
  }
  view_.loader = found->first;
  if (found->second.loaded_clocks.size() == view_.clocks.size()) view_.clocks = found->second.loaded_clocks;
}

}  // namespace paceline
