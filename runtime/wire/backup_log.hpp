#pragma once

#include "runtime/wire/calls.hpp"
#include "runtime/wire/view.hpp"

/// What a partition's primary sends its backup: one numbered sequence of records. An update of a dense chunk is lent on
/// its table's lane, and any other record is a control message.
namespace paceline {

/// The header of a record that is lent, and of the backup's answer that it has all records up to that one.
struct RecordNumber {
  std::uint64_t value = 0;
};

/// What a chunk, or a partition's rows, knows of one worker's last push.
struct LastPush {
  Clock next_clock;
  std::uint32_t gathered_at = 0;  ///< See Scheduler::Position.
  std::uint16_t worker = 0;
  std::uint8_t refused = 0;
  std::uint8_t dropped = 0;
};
static_assert(max_workers <= 1 << 16);

/// The rest of what a chunk has decided so far.
struct ChunkProgress {
  std::uint64_t samples = 0;
  std::uint32_t version = 0;
  std::uint32_t gathered = 0;
  std::uint32_t gatherers = 0;
  std::uint32_t cut_due = 0;
};

/// One push, or the sum of several.
struct PushSummary {
  std::uint64_t used = 0;
  std::uint64_t samples = 0;
  std::uint64_t position = 0;
  Rank worker;
  std::uint32_t is_present = 0;
};

/// See record_packing.hpp. With `codes`, each push of the update is there as it came, after its PushSummary.
enum class Packing : std::uint32_t { none, nonzero, upper_halves, codes };

/// Starts the payload of a lent record. The gradient follows if any segment is used, and then a LastPush for each
/// worker whose clock the update ended.
struct alignas(64) DecidedUpdate {
  ChunkProgress progress;
  PushSummary push;
  double weight = 1;
  std::uint32_t chunk = 0;  ///< Within the partition.
  std::uint32_t members = 0;
  std::uint32_t pushes = 0;
  std::uint32_t action = 0;  ///< The scheduler's.
  Packing packing = Packing::none;
  std::uint32_t gradient_bytes = 0;
};

/// See RowStore::changes.
struct RowChanges {
  std::vector<float> records;
  std::vector<std::uint64_t> counts;
};

struct Record {
  /// The first, with the tables' present plans.
  struct Begin {
    std::vector<TableSpec> tables;
    View view;
    PartitionRange range;
  };
  /// For a new backup. Updates of a chunk are sent only after this.
  struct ChunkCopy {
    std::uint32_t table = 0;
    std::uint32_t chunk = 0;
    ChunkProgress progress;
    std::vector<LastPush> workers;
    std::vector<Block> blocks;
    PushSummary gathered;
    std::vector<float> gathered_values;
  };
  /// Rows and counts as they are now stored. They count when the last piece has come, which says whose pushes they
  /// hold.
  struct Rows {
    struct Push {
      Rank worker;
      Clock next_clock;
      std::uint32_t rows_refused = 0;
      std::uint64_t rows_without_room = 0;
    };

    std::uint32_t table = 0;
    RowChanges changes;
    bool is_last = true;
    RowTime time;
    std::vector<Push> pushes;
    std::uint64_t samples = 0;
    bool cut_due = false;
    bool is_copy = false;  ///< For a new backup.
  };
  using Body = std::variant<Begin, View, Restart, Install, ChunkCopy, Rows>;

  std::uint64_t number = 0;
  Body body;
};

/// Primary to coordinator.
struct BackupNews {
  std::uint32_t partition = 0;
  std::uint32_t backup_since = 0;
  std::string failure;  ///< Empty if the backup is whole; otherwise why the link to it is lost.
};

}  // namespace paceline
