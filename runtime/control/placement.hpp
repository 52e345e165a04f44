#pragma once

#include "runtime/control/job_state.hpp"

/// Where the copies of the partitions go. These are a part of next(), and each makes a new revision of the placement.
namespace paceline {

/// Makes a partition on each shard that takes a share, and has the view name those.
void add_partitions(JobState& job);
void drop_partitions(JobState& job, PartitionRange range);
/// Gives a backup to each partition that can have one: in another process, and on another host if there is one.
void place_backups(JobState& job);
/// Promotes the backups of its primaries. Returns false if it had the last copy of something.
[[nodiscard]] bool remove_shard(JobState& job, std::uint32_t shard);

[[nodiscard]] bool can_do_without(const JobState& job, std::uint32_t shard);
[[nodiscard]] bool holds_a_copy(const JobState& job, std::uint32_t shard);
/// Whether there is a shard for add_partitions().
[[nodiscard]] bool has_a_shard_that_stays(const JobState& job);
/// The old partitions stay until the new ones are filled.
[[nodiscard]] bool has_room_to_repartition(const JobState& job);

/// The worker whose process should start a shard, since the partitions can have no backups otherwise.
[[nodiscard]] std::optional<Rank> host_for_spare(const JobState& job);

}  // namespace paceline
