#pragma once

#include "runtime/control/coordinator.hpp"
#include "runtime/control/election.hpp"
#include "runtime/control/link_reports.hpp"
#include "runtime/control/metrics.hpp"
#include "runtime/control/process_list.hpp"
#include "runtime/control/rendezvous_server.hpp"
#include "runtime/control/state_replicator.hpp"

namespace paceline {

/// The I/O and the deadlines around JobState: it turns messages and losses into events, and sends what comes of them.
class Coordinator final : public Role {
 public:
  Coordinator(Environment environment, Options wanted, CoordinatorHooks hooks)
      : Role(std::move(environment), std::move(wanted),
             {RoleKind::coordinator, hooks.succession ? static_cast<std::uint32_t>(hooks.succession->term - 1) : 0}),
        hooks_(std::move(hooks)),
        processes_(options().timeouts.wait),
        link_reports_(options().timeouts.silence / 20) {}

  awaitable<void> run() { return start(serve()); }

 private:
  using Key = std::pair<RoleKind, std::uint32_t>;

  // coordinator.cpp
  awaitable<void> serve();
  void make_slots();
  awaitable<void> start_job(std::string address);
  void dispatch(JobEvent event);
  void send(RoleKind kind, const std::vector<Rank>& to, Control message);
  void say(Severity severity, std::string line);
  void report_change();
  [[nodiscard]] const std::vector<Rank>& members() const { return job_.view.members; }
  [[nodiscard]] std::vector<Peer*>& slots(RoleKind kind) { return kind == RoleKind::shard ? shards_ : workers_; }
  [[nodiscard]] Duration wait_timeout() const;
  void on_message(Peer& peer, Control message) override;
  void on_shard_message(const Peer& peer, Control message);
  void on_worker_message(const Peer& peer, Control message);
  void relay(std::vector<Rank> to, Control message);
  void on_tick(Duration elapsed) override;

  // coordinator_takeover.cpp
  void inherit(const Succession& succession);
  void take_over(const Succession& succession, const std::string& address);
  awaitable<void> look_for(Key member);
  void give_up_on(Key member, std::string_view why);
  [[nodiscard]] bool is_alone() const;
  void on_stuck();
  void on_rejoin(Peer& peer, const Hello& hello);
  void note_pause();

  // coordinator_members.cpp
  [[nodiscard]] Identity identity_of(RoleKind kind, std::uint32_t rank) const;
  [[nodiscard]] std::string name_of(RoleKind kind, std::uint32_t rank);
  [[nodiscard]] bool is_member(const Peer& peer) const;
  [[nodiscard]] std::vector<std::string> absent() const;
  [[nodiscard]] Status status() const;
  void list(RoleKind kind, std::uint32_t rank, const JobState::Member& member);
  void unlist_shard(std::uint32_t rank);
  void turn_late_worker_away(Rank rank, std::string_view why);
  void lose(RoleKind kind, std::uint32_t rank, const std::string& cause);
  void evict(Rank rank, const std::string& cause);
  void judge(const LinkReports::Report& report);
  void on_hello(Peer& peer, Hello hello);
  void on_late_shard(Peer& peer, const JobState::Member& member);
  void on_leave(RoleKind kind, std::uint32_t rank);
  void on_progress(const Peer& peer, const ProgressReport& progress);
  [[nodiscard]] bool is_outsider(const Peer& peer) const override;
  void on_peer_lost(Peer& peer, const Error& error) override;
  void check_barrier(Duration elapsed);

  CoordinatorHooks hooks_;
  ProcessList processes_;
  LinkReports link_reports_;
  RendezvousServer rendezvous_;
  event::Start start_;
  std::vector<event::LateWorker> early_;  // They came before the start.
  JobState job_;
  StateReplicator replicator_{*this, job_, [this] { on_stuck(); }};
  MetricsPage metrics_{*this, [this] { return status(); }};

  std::vector<Peer*> workers_;  // By rank, which is never used twice.
  std::vector<Peer*> shards_;
  std::map<Key, Duration> absent_;  // After a takeover, with the time that each has left to rejoin.
  std::set<const Peer*> outcasts_;  // They came to rejoin, and have been told that they are out.
  std::vector<std::pair<std::vector<Rank>, Control>> unrelayed_;
  std::multimap<Duration, event::Message> backup_reports_;  // By when they are due.
  bool is_over_ = false;                                    // The job has ended well, but no quorum is left to be told.
  std::string last_loss_;
  std::optional<Error> pause_;  // This process has lately been stopped, so a closed link shows nothing.
  Duration since_pause_{};
  std::size_t just_left_ = 0;  // Since the last barrier, and not long ago.
  Duration since_leave_{};
  Duration spare_awaited_for_{};
  Duration waited_{};  // For the answers to a view.
  Epoch spared_in_;
};

}  // namespace paceline
