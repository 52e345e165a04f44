#pragma once

#include "runtime/control/job_state.hpp"

namespace paceline {

/// The body of next(): it takes one event into a Transition.
class EventHandler {
 public:
  explicit EventHandler(Transition& result)
      : result_(result), job_(result.state), view_(job_.view), revision_(job_.placement.revision) {}

  // job_state.cpp
  void operator()(event::Start& start);
  void operator()(event::Message& event);
  void operator()(event::LateWorker& late);
  void operator()(event::Takeover& takeover);
  void operator()(const event::Rejoin& member);
  void operator()(event::Failure& failure);
  void operator()(const Eviction& eviction);
  void operator()(const Stop& stop);
  void operator()(const event::Tick& tick);
  void settle();

  // shard_events.cpp
  void operator()(event::LateShard& late);
  void operator()(const ShardLost& lost);
  void operator()(const event::NoSpare& none);

 private:
  // job_state.cpp
  JobState& change();
  void tell(std::vector<Rank> to, Control message, RoleKind kind = RoleKind::worker);
  void say(Severity severity, std::string line);
  bool from_worker(Rank rank, Control& message);
  void catch_up(RoleKind kind, Rank rank);
  void publish_to_shards();
  void publish_to_workers();
  void tell_view(const std::vector<Rank>& workers);
  void invite_late_workers();
  void admit_late_workers();
  void advance();
  void remove(Rank rank);
  void let_go(Rank rank);
  [[nodiscard]] bool has_last_copy(Rank rank) const;
  void let_leavers_go();
  void break_ring();
  bool take_call(Rank rank, Call& call);
  void answer_reducers();

  // shard_events.cpp
  [[nodiscard]] std::string shard_name(std::uint32_t rank) const;
  [[nodiscard]] std::vector<Rank> all_shards() const;
  bool from_shard(std::uint32_t rank, const Control& message);
  void on_news(std::uint32_t primary, const BackupNews& news);
  void publish_placement();
  [[nodiscard]] bool awaits_backups() const;
  void ask_to_repartition();
  void ask_for_spare();

  Transition& result_;
  JobState& job_;
  View& view_;
  std::uint32_t revision_;  // Of the placement that the shards have.
};

}  // namespace paceline
