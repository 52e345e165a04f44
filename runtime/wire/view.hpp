#pragma once

#include <map>

#include "runtime/wire/table_spec.hpp"

namespace paceline {

/// A client only asks the coordinator or the shards something, and is no part of the job. Nor is a rank of a
/// Communicator, or a Pod.
enum class RoleKind : std::uint8_t { worker, shard, coordinator, client, rank, pod };

[[nodiscard]] std::string_view to_string(RoleKind kind);

/// What a view asks of the workers at a barrier, in this order. After each but the last, they arrive again.
enum class Task : std::uint8_t {
  close,    ///< Keep a copy of the tables that must move, close their routes, and take up a new plan.
  open,     ///< Make the links and lanes that are lacking.
  restore,  ///< The loader moves those tables to their new owners.
  load,     ///< The loader installs its snapshot or checkpoint, or a new table's first values.
  read,     ///< Read the weights, and pin the tables if that is wanted.
  resume,
};

/// A table's plan in place of the one that it was declared with.
struct Replan {
  std::uint32_t table = 0;
  Plan plan;
  Epoch since;
};

/// The partitions that together hold every table on shards. Their numbers are never used twice.
struct PartitionRange {
  std::uint32_t first = 0;
  std::uint32_t count = 0;

  [[nodiscard]] bool contains(std::uint32_t partition) const { return partition - first < count; }
  friend bool operator==(const PartitionRange&, const PartitionRange&) = default;
};

/// Where a worker waits for the others of its host.
struct HostSlot {
  std::string host;  ///< network_identity().
  std::string address;
};

/// Who is in the job and how it stands. The coordinator publishes one at the start, and one each time that all workers
/// have arrived: first to the shards, and to the workers when every shard has seen it.
struct View {
  Epoch epoch;
  std::uint32_t workers = 0;  ///< Ranks, including those that are gone.
  std::vector<Rank> members;
  PartitionRange partitions;
  std::vector<Clock> clocks;           ///< By table.
  std::optional<TableSpec> new_table;  ///< The last of `clocks`, if it is new in this view.
  std::optional<Rank> loader;
  std::vector<std::string> states;  ///< By rank, in the first view of a cut, for the workers that want them.
  Task task = Task::resume;
  std::uint32_t lost = 0;  ///< Workers evicted so far.
  std::uint32_t shards_lost = 0;
  std::uint32_t coordinators_lost = 0;

  bool repairs = false;  ///< The workers came in mid-step to form a ring again, and this is no cut.
  bool cut_due = false;  ///< Some of them came for a cut, and wait for the rest.
  Clock furthest;        ///< The clock of the survivor that the ring was restored from.

  std::vector<Replan> replans;  ///< The latest of each table that has had one. Workers get them to close and to open.
  std::optional<std::uint32_t> replanned;        ///< The table whose plan changes, until it is restored.
  std::optional<PartitionRange> old_partitions;  ///< When shards have come or gone, until the tables are restored.

  /// The tables whose replicas had diverged under gossip when this barrier began, with the samples behind that.
  std::map<std::uint32_t, std::uint64_t> diverged;
  std::map<Rank, HostSlot> hosts;  ///< To open, if the workers have several, and for those that reduce there.
};

/// Which shard holds which copy of each partition.
struct Placement {
  struct Copies {
    PartitionRange range;
    std::uint32_t primary = 0;
    std::optional<std::uint32_t> backup;
    std::uint32_t backup_since = 0;  ///< The revision that chose it.
    bool is_whole = false;           ///< Only a whole backup is promoted.
  };

  std::uint32_t revision = 0;
  std::uint32_t shard_threads = 1;
  std::map<std::uint32_t, std::string> shards;  ///< An address for each thread of each live shard.
  std::map<std::uint32_t, Copies> partitions;
};

}  // namespace paceline
