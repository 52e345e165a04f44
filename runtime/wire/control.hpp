#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <paceline/error.hpp>

#include "runtime/table_spec.hpp"
#include "transport/frame.hpp"

namespace paceline {

enum class RoleKind : std::uint8_t { worker, shard, coordinator };

[[nodiscard]] std::string_view to_string(RoleKind kind);

struct Heartbeat {};

/// The first message on every link, from the side that connected.
struct Hello {
  RoleKind kind = RoleKind::worker;
  std::uint32_t rank = 0;
  std::string job;
  std::string address;        ///< Where a shard listens.
  std::uint32_t threads = 1;  ///< Each thread of a shard joins by itself, with a rank of its own.
};

/// Who is in the job and how it stands. The coordinator publishes one at the start, and one each time that all workers
/// have arrived: first to the shards, and to the workers when every shard has seen it.
struct View {
  Generation generation;
  std::uint32_t workers = 0;  ///< Ranks, including those that have left.
  std::vector<Rank> members;
  std::vector<std::string> shards;     ///< An address for each thread.
  std::vector<Clock> clocks;           ///< By table.
  std::optional<TableSpec> new_table;  ///< The last of `clocks`, if it is new in this view.
  std::optional<Rank> loader;          ///< Who overwrites the tables now.
  std::vector<std::string> states;     ///< By rank; sent to workers only.
  bool copies_out = false;             ///< Whether some worker takes a snapshot now.
  std::uint32_t shard_threads = 1;
};

/// Shard to coordinator.
struct ViewSeen {
  Generation generation;
};

/// Worker to shard: it is about to time their link.
struct Probe {};

struct LinkSpeed {
  double bytes_per_second = 0;
  double round_trip_seconds = 0;
};

/// Worker to coordinator: it has no operation under way, and waits for the next view.
struct Arrival {
  Generation generation;
  std::vector<Clock> clocks;
  std::optional<TableSpec> new_table;
  bool loads = false;
  std::string state;  ///< The user's; or, with a new table on a ring, where the worker listens.
  bool copies_out = false;
  std::optional<LinkSpeed> link_speed;  ///< To fit a new table to.
};

/// Worker to shard: it has gone to a cut, so nobody is to wait for it in this generation.
struct Rest {
  Generation generation;
};

/// From a worker: where to put this table's new weights.
struct Attach {
  std::uint32_t table = 0;
  RemoteSpan weights;
};

/// From a worker that leaves, or from the coordinator to the shards when the last has.
struct Farewell {};

/// The job has failed, or the receiver is not let in. It carries the first cause, so that all roles report the same.
struct Abort {
  std::string cause;
  Error::Kind kind = Error::Kind::running;
};

/// Worker to worker: it takes part in no further operation on a ring; until the next view, or for good.
struct Halt {
  Generation generation;
  bool for_good = false;
  std::vector<std::uint64_t> operations;  ///< How many it has done, by table.
};

/// New alternatives go at the end: the index is on the wire.
using Control = std::variant<Heartbeat, Hello, View, ViewSeen, Arrival, Rest, Attach, Farewell, Abort, Halt, Probe>;

[[nodiscard]] std::string encode(const Control& message);
[[nodiscard]] std::string encode(const TableSpec& spec);
/// Throws Error if the bytes are malformed, or describe a view or table that cannot be.
[[nodiscard]] Control decode_control(std::string_view bytes);

constexpr std::uint32_t max_workers = 4096;
constexpr std::uint32_t max_shards = 1024;
constexpr std::uint32_t max_shard_threads = 16;

}  // namespace paceline
