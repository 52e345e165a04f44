#pragma once

#include "runtime/wire/calls.hpp"
#include "runtime/wire/table_spec.hpp"
#include "transport/frame.hpp"

namespace paceline {

/// A client only asks the coordinator something, and is no part of the job.
enum class RoleKind : std::uint8_t { worker, shard, coordinator, client };

[[nodiscard]] std::string_view to_string(RoleKind kind);

struct Heartbeat {};

/// The first message on every link, from the side that connected.
struct Hello {
  RoleKind kind = RoleKind::worker;
  std::uint32_t rank = 0;
  std::string job;
  std::string address;        ///< Where a shard listens.
  std::uint32_t threads = 1;  ///< Each thread of a shard joins by itself, with a rank of its own.
  Epoch epoch;                ///< Between workers: that of the view which called for this link.
  std::string host;
  std::int64_t pid = 0;
};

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

/// Who is in the job and how it stands. The coordinator publishes one at the start, and one each time that all workers
/// have arrived: first to the shards, and to the workers when every shard has seen it.
struct View {
  Epoch epoch;
  std::uint32_t workers = 0;  ///< Ranks, including those that are gone.
  std::vector<Rank> members;
  std::vector<std::string> shards;     ///< An address for each thread. Sent only at the start, to close and to open.
  std::vector<Clock> clocks;           ///< By table.
  std::optional<TableSpec> new_table;  ///< The last of `clocks`, if it is new in this view.
  std::optional<Rank> loader;
  std::vector<std::string> states;  ///< By rank, in the first view of a cut, for the workers that want them.
  std::uint32_t shard_threads = 1;
  Task task = Task::resume;
  std::uint32_t lost = 0;  ///< Workers evicted so far.

  bool repairs = false;  ///< The workers came in mid-step to form a ring again, and this is no cut.
  bool cut_due = false;  ///< Some of them came for a cut, and wait for the rest.
  Clock furthest;        ///< The clock of the survivor that the ring was restored from.

  std::vector<Replan> replans;             ///< The latest of each table that has had one. Sent as `shards` is.
  std::optional<std::uint32_t> replanned;  ///< The table whose plan changes, until it is restored.
  bool rebuilding = false;                 ///< A shard has been replaced, until the tables are restored.
  bool ring_is_whole = false;              ///< As it is closed, so that its rule's state can move.
};

/// Shard to coordinator.
struct ViewSeen {
  Epoch epoch;
};

struct LinkSpeed {
  double bytes_per_second = 0;
  double round_trip_seconds = 0;
};

/// How good a worker's copy of the tables is.
struct CopyStatus {
  Clock clock;
  std::uint64_t chunks = 0;    ///< Done in the step that broke off.
  std::optional<Rank> writer;  ///< Who was putting into its weights; a chunk may be torn if that worker is gone.
  std::uint64_t samples = 0;   ///< Of the tables on shards.
};

/// Worker to coordinator: it has no operation under way, and waits for the next view.
struct Arrival {
  Epoch epoch;
  std::vector<Clock> clocks;  ///< Those that it is to have afterwards.
  std::optional<TableSpec> new_table;
  std::string state;
  bool wants_states = false;
  std::optional<LinkSpeed> link_speed;  ///< To fit a new table to.
  std::string address;                  ///< Where it listens, if there is a ring.
  bool repairs = false;                 ///< It comes out of a step, on a broken ring.
  bool retries = false;                 ///< A lost process kept it from finishing the view's task.
  std::optional<CopyStatus> copy;       ///< If it can restore the tables.
  bool loads = false;
  std::vector<Clock> loaded_clocks;  ///< Those of what it loads.
  std::optional<Replan> replan;
};

/// Worker to shard: it has gone to a cut, so nobody is to wait for it in this epoch.
struct Rest {
  Epoch epoch;
};

/// From a worker: where to put this table's new weights. For a sparse table it only opens the lane.
struct Attach {
  std::uint32_t table = 0;
  RemoteSpan weights;
};

/// From a worker that leaves, or from the coordinator to the shards when the last has.
struct Leave {};

/// The job has failed, or the receiver is not let in. It carries the first cause, so that all roles report the same.
struct Abort {
  std::string cause;
  Error::Kind kind = Error::Kind::running;
};

/// Worker to worker: it takes part in no further operation on a ring; until the next view, or for good.
struct Halt {
  Epoch epoch;
  bool for_good = false;
  std::vector<std::uint64_t> operations;  ///< How many it has done, by table.
};

/// From the coordinator: this worker is out. To the coordinator: the sender has lost its link to this worker.
struct Eviction {
  Rank rank;
  std::string cause;
  Epoch epoch;
  std::vector<Rank> also_silent;  ///< From a shard: other workers that it has not heard lately.
};

/// Coordinator to workers: these have left.
struct Departure {
  std::vector<Rank> ranks;
};
/// Coordinator to workers: stop using the ring, and come to form it again.
struct RingLost {};
/// Coordinator to workers: do without this shard's chunks, and come to a cut, at which another takes its place.
struct ShardLost {
  std::uint32_t shard = 0;
};
/// Coordinator to workers: a late worker waits for a cut.
struct CutRequest {};

/// From a client, and from the coordinator to the workers: save and end.
struct Stop {};

/// Coordinator to a late worker, which arrives once it has declared these tables; or to a shard that replaces another.
struct Welcome {
  Rank rank;
  std::vector<TableSpec> tables;
};

/// A worker is `blocked` while its program waits for other ranks outside this job.
enum class Activity : std::uint8_t { between_steps, computing, waiting, at_cut, blocked };

/// Worker to coordinator, a few times a second.
struct ProgressReport {
  Activity activity = Activity::between_steps;
  double seconds = 0;  ///< Since it last got anywhere.
  Clock clock;         ///< Of the first table, as are the samples.
  std::uint64_t samples = 0;
  double wait_fraction = 0;  ///< Of the last few seconds.
};

/// Coordinator to a client, as the answer to its Hello.
struct Status {
  struct Process {
    RoleKind kind = RoleKind::worker;
    std::uint32_t rank = 0;
    std::string host;
    std::int64_t pid = 0;
    std::string address;
    ProgressReport progress;
    bool has_left = false;
  };

  std::string job;
  std::vector<Process> processes;
  std::vector<std::string> absent;  ///< The roles that the job waits for before it starts.
  std::uint32_t lost = 0;
};

/// From each task of a cluster's launcher, before they have their roles.
struct RendezvousEntry {
  std::uint32_t task = 0;
  std::uint32_t tasks = 0;
  std::string network;  ///< network_identity().
  std::string error;    ///< Why it cannot take part.
  std::string folder;   ///< The run's, from task 0.
};

/// Coordinator to each of those, once all have spoken.
struct RendezvousResult {
  std::string error;  ///< The first task's that has one.
  std::string folder;
  std::uint32_t shard_threads = 1;  ///< The coordinator's count, since the default depends on the host.
  std::string route;                ///< If not empty, the coordinator's host as this task is to name it to others.
  std::uint32_t turn = 0;           ///< At taking a shard. The hosts take turns, from task 0.
  std::uint32_t shards_before = 0;  ///< How many lower tasks take one.
};

/// To the coordinator, which sends it back with its own time. Both count microseconds from 1970.
struct TimeCheck {
  std::int64_t asked_us = 0;
  std::int64_t answer_us = 0;
};

using Control = std::variant<Heartbeat, Hello, View, ViewSeen, Arrival, Rest, Attach, Leave, Abort, Halt, Call, Reply,
                             Eviction, RingLost, CutRequest, Welcome, ProgressReport, Status, RendezvousEntry,
                             RendezvousResult, Stop, ShardLost, TimeCheck, Departure>;

[[nodiscard]] std::string encode(const Control& message);
[[nodiscard]] std::string encode(const TableSpec& spec);
/// Throws Error if the bytes are malformed, or describe a view or table that cannot be.
[[nodiscard]] Control decode_control(std::string_view bytes);

constexpr std::uint32_t max_shards = 1024;
constexpr std::uint32_t max_shard_threads = 16;

}  // namespace paceline
