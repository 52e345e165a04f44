#pragma once

#include "runtime/wire/view.hpp"

/// Between a subscriber and the shards. The coordinator only tells it where those are.
namespace paceline {

/// Answered with a Directory.
struct DirectoryRequest {
  std::vector<std::string> names;  ///< The first that the job has counts.
};

struct Directory {
  std::vector<std::string> tables;  ///< All that the job has declared.
  std::optional<TableSpec> wanted;
  bool has_trained = false;
  Placement placement;
  PartitionRange partitions;
};

/// How many clocks each member has ended. A version of a table is the pushes of those.
using VersionVector = std::map<Rank, Clock>;

/// Replaces the last for that partition. It is answered once the partition has just that version, or never will.
struct VersionRequest {
  std::uint64_t id = 0;
  std::uint32_t partition = 0;
  std::uint32_t table = 0;
  Epoch epoch;
  std::optional<VersionVector> version;  ///< Without one, whichever it has now, and the answer comes at once.
  std::vector<RowKey> keys;
};

/// For the next chunks of that version, in their order. With 0 the shard lets go of it, and does not answer.
struct ChunksRequest {
  std::uint64_t id = 0;
  std::uint32_t partition = 0;
  std::uint32_t chunks = 0;
};

struct VersionReply {
  enum class Outcome : std::uint8_t {
    whole,
    missed,       ///< Some chunk is at another version, or the members have changed.
    unavailable,  ///< The shard is not that partition's primary, has no room, or its tables are moving or loading.
  };

  std::uint64_t id = 0;
  std::uint32_t partition = 0;
  Outcome outcome = Outcome::unavailable;
  Epoch epoch;
  VersionVector highest;  ///< Among the partition's chunks.
  Clock complete_before;  ///< The version has every update that is stamped earlier.
  std::vector<float> values;
};

/// In one read. A shard gathers its part in one go, while pushes wait.
[[nodiscard]] inline std::size_t max_subscriber_rows(const RowShape& shape) {
  return std::min<std::size_t>(std::size_t{1} << 20, (std::size_t{64} << 20) / (shape.width * sizeof(float)));
}

/// Null if a subscriber can read the table.
[[nodiscard]] inline const char* objection_to_subscribers(const TableSpec& spec) {
  const Consistency& consistency = spec.plan.consistency;
  if (std::holds_alternative<Mean>(spec.plan.rule))
    return "it only averages, as prepare()'s does under bsp, so the shards have no weights; train with ssp or asp";
  if (consistency.on_ring) return "it lies on the workers; train with bsp, ssp or asp";
  if (consistency.quorum || consistency.plugin)
    return "its chunks may group pushes differently, so it has no whole version; train with bsp, ssp or asp";
  return nullptr;
}

}  // namespace paceline
