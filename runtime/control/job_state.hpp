#pragma once

#include <algorithm>
#include <map>
#include <set>

#include <paceline/log.hpp>

#include "runtime/wire/control.hpp"

namespace paceline {

/// All that the coordinator has decided, as a plain value that the archive can write. Only next() changes it.
struct JobState {
  struct Starting {};
  struct Training {};
  /// From when all members have arrived until they resume. A task that a loss left undone stays, and is set again.
  struct Barrier {
    std::set<Task> tasks;
    std::optional<Replan> replan;  ///< Until the view has it.
    bool repartitions = false;     ///< The same.
  };
  struct Ended {
    std::optional<Abort> failure;
  };
  enum class Ring : std::uint8_t { none, whole, has_gap, lost };  ///< The workers know that it is `lost`.

  /// The first coordinator's, which the next ones keep.
  struct Settings {
    std::uint32_t min_workers = 1;
    std::uint32_t replicas = 0;  ///< As Options has it, but 2 if the job began with backups.
    std::int64_t wait_ms = 0;
    bool workers_can_save = false;
    std::string metrics;
  };
  /// A worker, or a thread of a shard.
  struct Member {
    std::string host;
    std::int64_t pid = 0;
    std::string process;
    std::string address;
    std::string ballots;
    bool can_start_shard = false;
    bool is_spare = false;  ///< A shard in a worker's process, which takes no share of its own.
    bool is_leaving = false;
  };
  struct LateWorker {
    Member member;
    bool is_welcomed = false;
    std::optional<Arrival> arrival;
  };
  /// Of the states that the workers brought to the last cut.
  struct Reduction {
    std::vector<std::string> states;
    std::optional<std::string> result;
    std::map<Rank, std::uint64_t> calls;  ///< That wait for the result.
    std::optional<Rank> reducer;
  };

  [[nodiscard]] bool is_member(Rank rank) const { return std::ranges::binary_search(view.members, rank); }
  [[nodiscard]] bool has_started() const { return !std::holds_alternative<Starting>(operation); }
  [[nodiscard]] bool has_ended() const { return std::holds_alternative<Ended>(operation); }
  [[nodiscard]] const std::map<std::uint32_t, Member>& members_of(RoleKind kind) const {
    return kind == RoleKind::shard ? shards : workers;
  }
  /// A member's address, for the coordinator.
  [[nodiscard]] std::string dialable(const std::string& address) const;
  [[nodiscard]] const Plan& plan_of(std::uint32_t table) const;

  // What the next coordinator needs; see parts_of().
  std::variant<Starting, Training, Barrier, Ended> operation;
  Settings settings;
  View view;  ///< The epoch, the members and the plans.
  Placement placement;
  std::vector<TableSpec> tables;  ///< As they were declared.
  std::map<std::uint32_t, Member> workers;
  std::map<std::uint32_t, Member> shards;
  std::uint32_t next_worker = 0;
  std::uint32_t next_shard = 0;
  std::vector<Rank> evicted;
  std::set<Rank> wanting_states;
  Reduction reduction;
  Ring ring = Ring::none;
  Epoch ring_opened;
  std::vector<Rank> ring_members;
  std::map<Rank, std::string> ring_addresses;
  std::set<std::pair<std::uint32_t, std::uint32_t>> cut_off;  ///< Primaries, each with a shard that it cannot reach.
  std::optional<Rank> asked_for_spare;
  bool is_repartition_due = false;
  bool is_stopping = false;
  std::optional<Abort> failure_after_save;
  std::string coordinator_process;
  std::string wildcard_host;  ///< See Welcome.

  // What the members tell the next coordinator again.
  std::set<std::uint32_t> unconfirmed;  ///< The shards that have yet to see the view. The workers get it after them.
  bool is_published = false;
  bool is_inherited = false;                    ///< The last coordinator may have published the view.
  bool has_new_primaries = false;               ///< Of which the workers have yet to hear.
  std::map<std::uint32_t, RowUsage> row_usage;  ///< By shard.
  std::map<Rank, Arrival> arrivals;
  std::map<Rank, LateWorker> late_workers;
  /// They hold the last copy of a ring's partition; or, where it says so, a replica under gossip.
  std::map<Rank, bool> leaving;
  std::vector<Rank> departed;  ///< Of whom the members have yet to hear.
};

/// What outlives a coordinator, in parts that change at different rates.
[[nodiscard]] std::vector<std::string> parts_of(const JobState& job);
/// Throws Error if they are malformed.
[[nodiscard]] JobState job_state_in(const std::vector<std::optional<std::string>>& parts);

namespace event {
struct Start {
  JobState::Settings settings;
  std::map<std::uint32_t, JobState::Member> workers;
  std::map<std::uint32_t, JobState::Member> shards;
  std::uint32_t shard_threads = 1;
  std::string process;  ///< The coordinator's.
};
/// An Arrival, Leave or Call from a worker, or a ViewSeen, BackupNews, RowUsage or Leave from a shard.
struct Message {
  RoleKind kind = RoleKind::worker;
  std::uint32_t rank = 0;
  Control message;
};
struct LateWorker {
  Rank rank;
  JobState::Member member;
};
/// It takes the next rank.
struct LateShard {
  JobState::Member member;
};
/// The first event of a coordinator that follows another.
struct Takeover {
  std::string process;
  std::string wildcard_host;
  bool is_loss = true;  ///< Or else the last one left with its process.
};
/// A member has found that one.
struct Rejoin {
  RoleKind kind = RoleKind::worker;
  std::uint32_t rank = 0;
};
struct Failure {
  Abort abort;
  bool saves_first = false;
};
/// The shard that a worker was asked to start has not come.
struct NoSpare {};

struct Tick {};
}  // namespace event
/// An Eviction is also for a late worker that is gone.
using JobEvent = std::variant<event::Start, event::Message, event::LateWorker, event::LateShard, event::Takeover,
                              event::Rejoin, event::Failure, Eviction, ShardLost, Stop, event::NoSpare, event::Tick>;

struct Transition {
  struct Message {
    RoleKind kind = RoleKind::worker;
    std::vector<Rank> to;
    Control message;
  };

  JobState state;
  bool is_changed = false;  ///< In its parts. Nothing below may then be done before a quorum has those.
  std::vector<Message> messages;
  std::vector<std::pair<Severity, std::string>> lines;  ///< For the log.
  std::vector<Rank> admitted;
  std::vector<Rank> turned_away;  ///< Late workers that lack a table.
  std::vector<std::pair<RoleKind, std::uint32_t>> left;
  bool is_refused = false;  ///< The message was out of turn, and has changed nothing.
};

/// A pure function.
[[nodiscard]] Transition next(JobState state, JobEvent event);

/// Chooses the next task at a barrier, from each member's arrival. A part of next(). Throws Error if the job must end.
void advance_barrier(JobState& job, std::map<Rank, Arrival> arrivals, bool has_new_member);

}  // namespace paceline
