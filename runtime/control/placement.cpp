#include "runtime/control/placement.hpp"

#include <ranges>

namespace paceline {
namespace {

bool has_tables_on_shards(const JobState& job) {
  const auto is_on_shards = [&](std::uint32_t table) { return !job.plan_of(table).consistency.on_ring; };
  return job.view.replanned ||
         std::ranges::any_of(std::views::iota(0U, static_cast<std::uint32_t>(job.tables.size())), is_on_shards);
}

}  // namespace

void add_partitions(JobState& job) {
  std::vector<std::uint32_t> owners;
  for (const bool takes_spares : {false, true}) {
    if (!owners.empty()) break;
    for (const auto& [rank, shard] : job.shards) {
      if (!shard.is_leaving && shard.is_spare == takes_spares) owners.push_back(rank);
    }
  }
  PartitionRange& range = job.view.partitions;
  range = {range.first + range.count, static_cast<std::uint32_t>(owners.size())};
  for (std::uint32_t at = 0; at < range.count; ++at) job.placement.partitions[range.first + at] = {range, owners[at]};
  job.has_new_primaries = true;
  place_backups(job);
}

void drop_partitions(JobState& job, PartitionRange range) {
  std::erase_if(job.placement.partitions, [&](const auto& entry) { return range.contains(entry.first); });
  job.has_new_primaries = true;
  ++job.placement.revision;
}

// Among equals it is the next shard in turn, so that the loss of one spreads no further than it must.
void place_backups(JobState& job) {
  Placement& placement = job.placement;
  ++placement.revision;
  std::map<std::uint32_t, std::size_t> loads;
  for (const auto& [partition, copies] : placement.partitions) {
    if (copies.backup && job.view.partitions.contains(partition)) ++loads[*copies.backup];
  }
  for (auto& [partition, copies] : placement.partitions) {
    if (copies.backup || job.settings.replicas == 1) continue;
    const JobState::Member& primary = job.shards.at(copies.primary);
    std::tuple<bool, bool, std::size_t, std::uint32_t> best;
    for (const auto& [rank, shard] : job.shards) {
      if (shard.process == primary.process || shard.is_leaving || job.cut_off.contains({copies.primary, rank}))
        continue;
      const std::tuple cost{shard.is_spare, shard.host == primary.host, loads[rank], rank - copies.primary};
      if (copies.backup && cost >= best) continue;
      best = cost;
      copies.backup = rank;
    }
    if (!copies.backup) continue;
    copies.backup_since = placement.revision;
    ++loads[*copies.backup];
  }
}

bool remove_shard(JobState& job, std::uint32_t shard) {
  job.shards.erase(shard);
  job.placement.shards.erase(shard);
  for (auto& [partition, copies] : job.placement.partitions) {
    if (copies.primary != shard && copies.backup != shard) continue;
    if (copies.primary == shard) {
      const bool is_yet_to_be_filled =
          job.view.old_partitions && job.view.task == Task::close && job.view.partitions.contains(partition);
      if (!copies.is_whole && (job.shards.empty() || (has_tables_on_shards(job) && !is_yet_to_be_filled))) return false;
      copies.primary = copies.backup ? *copies.backup : job.shards.begin()->first;
      job.has_new_primaries = true;
    }
    copies = {copies.range, copies.primary};
  }
  place_backups(job);
  return true;
}

bool can_do_without(const JobState& job, std::uint32_t shard) {
  return std::ranges::all_of(job.placement.partitions | std::views::values, [shard](const Placement::Copies& copies) {
    return copies.primary != shard || copies.is_whole;
  });
}

bool holds_a_copy(const JobState& job, std::uint32_t shard) {
  return std::ranges::any_of(job.placement.partitions | std::views::values, [shard](const Placement::Copies& copies) {
    return copies.primary == shard || copies.backup == shard;
  });
}

bool has_a_shard_that_stays(const JobState& job) {
  return !std::ranges::all_of(job.shards | std::views::values, &JobState::Member::is_leaving);
}

// With a tenth to spare, since rows are hashed and the figures are half a second old.
bool has_room_to_repartition(const JobState& job) {
  std::vector<RowUsage> staying;
  std::uint64_t all_bytes = 0;
  for (const auto& [rank, usage] : job.row_usage) {
    if (!job.shards.contains(rank)) continue;
    all_bytes += usage.primary_bytes * (job.settings.replicas == 1 ? 1 : 2);
    if (!job.shards.at(rank).is_leaving) staying.push_back(usage);
  }
  return std::ranges::all_of(staying, [&](const RowUsage& usage) {
    return all_bytes == 0 || usage.used_bytes + all_bytes / staying.size() / 10 * 11 <= usage.limit_bytes;
  });
}

// The highest rank, since the lowest has the most to do.
std::optional<Rank> host_for_spare(const JobState& job) {
  if (job.settings.replicas != 2) return std::nullopt;
  auto staying =
      job.shards | std::views::values | std::views::filter([](const auto& shard) { return !shard.is_leaving; });
  if (staying.empty()) return std::nullopt;
  const JobState::Member& first = staying.front();
  const auto is_beside = [&](const JobState::Member& member) { return member.process == first.process; };
  if (!std::ranges::all_of(staying, is_beside)) return std::nullopt;
  std::optional<Rank> best;
  for (const auto& [rank, worker] : job.workers) {
    if (!worker.can_start_shard || is_beside(worker)) continue;
    if (!best || worker.host != first.host || job.workers.at(best->value).host == first.host) best = Rank{rank};
  }
  return best;
}

}  // namespace paceline
