#pragma once

#include "runtime/wire/backup_log.hpp"
#include "runtime/wire/council.hpp"
#include "runtime/wire/subscription.hpp"
#include "transport/frame.hpp"

namespace paceline {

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
  std::string process;  ///< The same for all roles that die together.

  // To the coordinator.
  std::string ballots;           ///< Where it takes those; empty if it cannot be dialled.
  bool can_start_shard = false;  ///< A worker's process can.
  bool rejoins = false;          ///< It is a member, and has lost the last coordinator.
  std::uint64_t promised = 0;    ///< See Vote.

  bool shares_host = false;  ///< To a worker: see HostPeers.

  // To a shard.
  std::uint32_t partition = 0;     ///< In a Communicator, the rank that it means to reach.
  std::uint32_t backup_since = 0;  ///< From a primary: see Placement.
};

/// Shard to coordinator; and the answer to a Hello that shares a host.
struct ViewSeen {
  Epoch epoch;
};

/// Shard to coordinator, when it changes: the memory of its sparse tables, but for those with a limit of their own.
struct RowUsage {
  std::uint64_t primary_bytes = 0;
  std::uint64_t used_bytes = 0;
  std::uint64_t limit_bytes = 0;
  friend bool operator==(const RowUsage&, const RowUsage&) = default;
};

struct LinkSpeed {
  double bytes_per_second = 0;
  double round_trip_seconds = 0;
  bool is_lower_bound = false;  ///< The probes were too few to fill the link.
};

/// How good a worker's copy of the tables is.
struct CopyStatus {
  Clock clock;
  std::uint64_t chunks = 0;    ///< Done in the step that broke off.
  std::optional<Rank> writer;  ///< Who was putting into its weights; a chunk may be torn if that worker is gone.
  std::uint64_t samples = 0;   ///< Of the tables on shards.
};

/// By table, the samples that some workers have pushed under gossip since the last cut, if any.
using GossipSamples = std::map<std::uint32_t, std::map<Rank, std::uint64_t>>;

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
  bool is_leaving = false;              ///< It comes only to hand a ring's partition on.
  bool retries = false;                 ///< A lost process kept it from finishing the view's task.
  std::optional<CopyStatus> copy;       ///< If it can restore the tables.
  bool loads = false;
  std::vector<Clock> loaded_clocks;  ///< Those of what it loads.
  std::optional<Replan> replan;
  std::optional<HostSlot> host_slot;
  GossipSamples gossip_samples;  ///< Its own, and its peers', who may never arrive.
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

/// From a worker or a shard that leaves; or from the coordinator to a shard that may go. A worker may go once it is
/// named in a Departure.
struct Leave {
  bool insists = false;      ///< It has waited long enough for a ring to take its partition.
  bool has_replica = false;  ///< Under gossip. That must first go into the mean.
};
/// Coordinator to a worker that asked to leave: first help to form the ring again.
struct Stay {};

/// The job has failed, or the receiver is not let in. It carries the first cause, so that all roles report the same.
struct Abort {
  [[nodiscard]] static Abort of(const Error& error) {
    return {error.what(), error.kind() == Error::Kind::input, error.outcome() == Error::Outcome::resumable};
  }
  [[nodiscard]] Error error() const {
    return Error(cause, is_bad_input ? Error::Kind::input : Error::Kind::running,
                 is_resumable ? Error::Outcome::resumable : Error::Outcome::failed);
  }

  std::string cause;
  bool is_bad_input = false;
  bool is_resumable = false;
};

/// Worker to worker: it takes part in no further operation on a ring, or on its host; until the next view, or for good.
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
  std::uint32_t partition = 0;    ///< Whose link it was.
};

/// From the coordinator: these workers have left.
struct Departure {
  std::vector<Rank> ranks;
};
/// Coordinator to workers: stop using the ring, and come to form it again.
struct RingLost {};
/// Coordinator to a shard: it is out.
struct ShardLost {
  std::uint32_t shard = 0;
  std::string cause;
};
/// Coordinator to a worker: too few shards are left for backups, so start one in your process.
struct SpareWanted {};
/// Coordinator to workers: a late worker, or a shard that comes or goes, waits for a cut.
struct CutRequest {};

/// From a client, and from the coordinator to the workers: save and end.
struct Stop {};

/// Coordinator to a late worker, which arrives once it has declared these tables; or to a late shard.
struct Welcome {
  Rank rank;
  std::vector<TableSpec> tables;
  std::string wildcard_host;  ///< The first coordinator's, if this one is elsewhere.
  std::uint32_t shard_threads = 1;
};

/// A worker is `blocked` while its program waits for other ranks outside this job.
enum class Activity : std::uint8_t { between_steps, computing, waiting, at_cut, blocked };

/// What a worker has done so far. Its times are from a look in each tick, since its first step.
struct Totals {
  std::uint64_t steps = 0;      ///< Of the first table, as is their staleness.
  std::uint64_t staleness = 0;  ///< The sum.
  std::uint64_t bytes_pushed = 0;
  double seconds = 0;
  double wait_seconds = 0;
};

/// Worker to coordinator, a few times a second.
struct ProgressReport {
  Activity activity = Activity::between_steps;
  double seconds = 0;  ///< Since it last got anywhere.
  Clock clock;         ///< Of the first table, as are the samples.
  std::uint64_t samples = 0;
  double wait_fraction = 0;  ///< Of the last few seconds.
  Totals totals;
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
  std::uint32_t shards_lost = 0;
  std::uint32_t coordinators_lost = 0;
  std::uint32_t without_backup = 0;  ///< Partitions.
  bool outlives_a_shard = false;     ///< Every partition has a whole backup.
};

/// From a Kubernetes pod, as the answer to a Hello.
struct PodStatus {
  std::map<std::string, std::string> coordinators;  ///< Of each job that it has been in, by name.
  bool is_terminating = false;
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

/// Between a Communicator's ranks: the sender's collective of this number differs from the receiver's.
struct Mismatch {
  std::uint64_t number = 0;
  std::string call;
};

using Control = std::variant<Heartbeat, Hello, View, ViewSeen, Arrival, Rest, Attach, Leave, Abort, Halt, Call, Reply,
                             Eviction, RingLost, CutRequest, Welcome, ProgressReport, Status, RendezvousEntry,
                             RendezvousResult, Stop, ShardLost, TimeCheck, Departure, Stay, SpareWanted, Placement,
                             Record, BackupNews, Council, StateCopy, StateSeen, Ballot, Vote, RowUsage, Mismatch,
                             PodStatus, DirectoryRequest, Directory, VersionRequest, ChunksRequest, VersionReply>;

[[nodiscard]] std::string encode(const Control& message);
[[nodiscard]] std::string encode(const TableSpec& spec);
/// Throws Error if the bytes are malformed, or describe a view or table that cannot be.
[[nodiscard]] Control decode_control(std::string_view bytes);

constexpr std::uint32_t max_shards = 1024;
constexpr std::uint32_t max_shard_threads = 16;

}  // namespace paceline
