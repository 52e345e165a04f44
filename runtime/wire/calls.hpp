#pragma once

#include <optional>
#include <variant>

#include <paceline/error.hpp>
#include <paceline/snapshot.hpp>

#include "base/ids.hpp"

/// A worker's requests that get one Reply each. Router sends them.
namespace paceline {

/// A run of one array of a dense tensor. Blocks name what they hold, so any layout can take them, and files store them.
struct DenseBlock {
  std::string table;
  std::string tensor;
  std::string slot;  ///< Empty for the weights.
  std::uint64_t offset = 0;
  std::optional<std::uint32_t> steps;
  std::vector<float> values;
};
/// Some rows of a sparse table, in no order.
struct RowBlock {
  std::string table;
  SparseState rows;
};
using Block = std::variant<DenseBlock, RowBlock>;
[[nodiscard]] inline const std::string& table_of(const Block& block) {
  return std::visit([](const auto& each) -> const std::string& { return each.table; }, block);
}
/// About so much is put in one.
constexpr std::size_t block_bytes = std::size_t{256} << 10;

/// Where a sparse partition stands. Between two times of one `history`, only pushes and expiry have changed it.
struct RowTime {
  std::uint64_t history = 0;
  std::uint64_t now = 0;  ///< In clocks, from no particular start.
};

/// To a shard, which only answers.
struct Probe {
  std::string padding;
};
/// To the coordinator, whose text says where that worker listens.
struct Lookup {
  Rank rank;
};
/// To the coordinator. One worker is sent the last cut's states, and gives the `result` that all others are then sent.
struct Reduce {
  std::optional<std::string> result;
};
/// To workers, as a part of a message. It is answered when it has been taken, or never will be.
struct Piece {
  std::uint64_t number = 0;  ///< From this sender to this receiver, in this epoch.
  bool is_last = false;
  std::string bytes;
};
/// To an owner: keep these tables' partitions as they are now, or take those that it has `retired` at this cut.
struct PinRequest {
  std::uint64_t pin = 0;
  std::vector<std::uint32_t> tables;
  bool retired = false;
  std::vector<std::uint32_t> backups;  ///< Tables of which a ring member's retired backup is wanted.
};
/// For a pin's next blocks. An owner that sees the file `draft` writes them to a part beside that instead, and at last
/// answers with the part's name and checksum.
struct ExportRequest {
  std::uint64_t pin = 0;
  std::uint64_t bytes = 0;
  std::string draft;
  std::map<std::uint32_t, std::uint64_t> changed_within;  ///< By sparse table, in clocks: the other rows are left out.
};
struct Unpin {
  std::uint64_t pin = 0;
};
/// Comes before a table's blocks. With `resets`, the owner drops its rows and its rule's state.
struct Restart {
  std::uint32_t table = 0;
  std::uint64_t samples = 0;
  bool resets = false;
};
/// It is answered with the count of rows for which there was no room.
struct Install {
  std::uint32_t table = 0;
  Block block;
};
/// To a shard, about a partition that it backs up. The text is the chunk, if that has the caller's push before `clock`.
struct BackupRead {
  std::uint32_t partition = 0;
  std::uint32_t table = 0;
  ChunkId chunk;
  Clock clock;
};
using Request =
    std::variant<Probe, Lookup, Reduce, Piece, PinRequest, ExportRequest, Unpin, Restart, Install, BackupRead>;

/// Workers have no links to each other but a ring's. So a shard, or else the coordinator, relays a call that names
/// `workers`, and the reply. It puts the sender in their place.
struct Call {
  std::uint64_t id = 0;
  Epoch epoch;
  std::vector<Rank> workers;
  Request request;
};

/// Whether it would change state, and is left over from a task that has been set again.
[[nodiscard]] inline bool is_outdated(const Call& call, Epoch now) {
  return call.epoch < now &&
         (std::holds_alternative<Restart>(call.request) || std::holds_alternative<Install>(call.request));
}

struct Reply {
  std::uint64_t id = 0;
  std::optional<Rank> worker;
  std::string error;
  bool is_lost = false;  ///< The pin went with the last primary.
  bool is_final = false;
  std::uint64_t number = 0;
  std::vector<std::string> texts;
  std::vector<Block> blocks;
  std::map<std::uint32_t, RowTime> times;  ///< Of the tables that were pinned.
};

}  // namespace paceline
