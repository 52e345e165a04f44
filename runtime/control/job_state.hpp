#pragma once

#include <algorithm>
#include <map>
#include <set>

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
    bool has_loaded = false;
  };
  struct Ended {
    std::optional<Abort> failure;
  };
  enum class Ring : std::uint8_t { none, whole, has_gap, lost };  ///< The workers know that it is `lost`.
  struct LateWorker {
    bool is_welcomed = false;
    std::optional<Arrival> arrival;
  };
  /// Of the states that the workers brought to the last cut.
  struct Reduction {
    std::vector<std::string> states;
    std::map<Rank, std::uint64_t> calls;  ///< That wait for the result.
    std::optional<Rank> reducer;
    std::optional<std::string> result;
  };

  [[nodiscard]] bool is_member(Rank rank) const { return std::ranges::binary_search(view.members, rank); }
  [[nodiscard]] bool has_started() const { return !std::holds_alternative<Starting>(operation); }

  std::variant<Starting, Training, Barrier, Ended> operation;
  View view;                            ///< The epoch, the members, the plans and the placement.
  std::vector<TableSpec> tables;        ///< As they were declared.
  std::set<std::uint32_t> unconfirmed;  ///< The shards that have yet to see the view. The workers get it after them.
  bool is_published = false;
  std::map<Rank, Arrival> arrivals;
  std::set<Rank> wanting_states;
  Reduction reduction;
  std::map<Rank, LateWorker> late_workers;
  std::vector<Rank> departed;                        ///< Of whom the members have yet to hear.
  std::map<std::uint32_t, std::string> lost_shards;  ///< With the address of a replacement, once one has come.
  Ring ring = Ring::none;
  Epoch ring_opened;
  std::map<Rank, std::string> ring_addresses;
  bool is_stopping = false;
};

namespace event {
struct Start {
  std::uint32_t workers = 0;
  std::vector<std::string> shards;
  std::uint32_t shard_threads = 1;
};
/// An Arrival, Leave or Call from a worker, or a ViewSeen from a shard.
struct Message {
  std::uint32_t rank = 0;
  Control message;
};
struct LateWorker {
  Rank rank;
};
struct ShardJoined {
  std::uint32_t rank = 0;
  std::string address;
};
struct Tick {};
}  // namespace event
/// An Eviction is also for a late worker that is gone.
using JobEvent = std::variant<event::Start, event::Message, event::LateWorker, Eviction, ShardLost, event::ShardJoined,
                              Stop, event::Tick>;

struct Transition {
  struct Message {
    RoleKind kind = RoleKind::worker;
    std::vector<Rank> to;
    Control message;
  };

  JobState state;
  std::vector<Message> messages;
  std::vector<Rank> admitted;
  std::vector<Rank> turned_away;  ///< Late workers that lack a table.
  bool is_refused = false;        ///< The message was out of turn, and has changed nothing.
};

/// A pure function.
[[nodiscard]] Transition next(JobState state, JobEvent event);

/// Chooses the next task at a barrier, from each member's arrival. A part of next(). Throws Error if the job must end.
void advance_barrier(JobState& job, std::map<Rank, Arrival> arrivals, bool has_new_shard, bool has_new_member);

}  // namespace paceline
