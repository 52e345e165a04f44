#pragma once

#include <atomic>
#include <set>

#include <paceline/worker.hpp>

#include "runtime/client/progress_meter.hpp"
#include "runtime/client/worker_table.hpp"
#include "runtime/collective/neighbours.hpp"
#include "runtime/wire/link_probe.hpp"

namespace paceline {

class WorkerRows;

/// What stands behind Worker: its links, its tables, and (in sitting.cpp) its side of a cut. Callers of its coroutines
/// keep it alive.
class WorkerRole final : public Role {
 public:
  static awaitable<Worker> join(Environment environment, Options options);

  [[nodiscard]] static const std::shared_ptr<WorkerRole>& of(const Worker& worker) { return worker.role_; }

  WorkerRole(Environment environment, const Options& options);

  /// Null for one that is lost, until its replacement is reached.
  [[nodiscard]] const std::vector<Peer*>& shards() const { return shards_; }
  /// As the last view had it. The worker's links and tables follow this.
  [[nodiscard]] const View& view() const { return view_; }
  /// The view's members, less those who were evicted since.
  [[nodiscard]] const std::vector<Rank>& survivors() const { return survivors_; }
  /// How many of those have not left either: the P by which shards scale a single push. Any thread may ask.
  [[nodiscard]] std::size_t live_workers() const { return live_workers_; }
  [[nodiscard]] std::uint32_t lost() const { return lost_; }
  [[nodiscard]] const std::vector<std::string>& states() const { return states_; }
  /// This worker's place among the view's members.
  [[nodiscard]] std::uint32_t place() const;
  /// Whether this worker is the one that overwrites the tables at the present cut.
  [[nodiscard]] bool loads() const { return view_.loader == Rank{options().rank}; }
  [[nodiscard]] Neighbours& neighbours() { return neighbours_; }
  [[nodiscard]] ProgressMeter& progress() { return progress_; }
  /// Waits until there is a link to another worker, while a ring is being opened. Both sides must call it.
  awaitable<Peer*> link_to(Rank rank);
  /// The shards, then the other workers that there are links to.
  [[nodiscard]] std::vector<const Peer*> data_peers() const;
  /// A worker's own deadline. It comes after that of the coordinator, who knows whom to blame, even for a worker that
  /// takes almost the whole timeout between steps and then hangs in one.
  [[nodiscard]] Duration backstop() const {
    return 2 * options().timeouts.wait + options().timeouts.silence + std::chrono::seconds(3);
  }
  /// The complaint when that has passed.
  [[nodiscard]] std::string overdue(const std::string& awaited) const;
  [[nodiscard]] bool is_at_cut() const { return at_cut_; }
  /// Throws Error unless the user may start something now.
  void require_usable() const;

  using Role::ending;

  void call_cut() { calls_cut_ = true; }
  [[nodiscard]] bool calls_cut() const { return calls_cut_; }
  /// Whether the program waits for other ranks outside this job, which the job's status then shows.
  void set_blocked(bool is_blocked) { is_blocked_ = is_blocked; }
  [[nodiscard]] bool asked_to_stop() const { return asked_to_stop_; }
  /// Stops all tables on the ring, until it has been formed again.
  void break_ring();
  [[nodiscard]] bool ring_is_broken() const { return ring_broken_; }
  /// What to restore a table from, in place of its weights' memory.
  void keep(std::size_t table, TableState state) { kept_[table] = std::move(state); }

  awaitable<Table> declare(std::string name, std::vector<TensorSpec> tensors, Plan plan, std::optional<Gpu> gpu);
  awaitable<std::shared_ptr<WorkerRows>> declare_sparse(std::string name, RowSpec rows, bool holds_integers, Plan plan);
  /// Either may be null. The tables are in the result only with a `spare`, whose memory they take. A sparse table that
  /// `load` lacks stays as it is.
  awaitable<Snapshot> cut(std::string state, Snapshot* spare, const Snapshot* load);
  void require_sparse_tables(const Snapshot& snapshot) const;
  awaitable<void> replan(std::shared_ptr<WorkerTable> table, Plan plan, std::string state);
  /// Meets the other survivors from out of a step on a broken ring, and forms a new one. Returns whether one of them
  /// had finished that step.
  awaitable<bool> mend(const WorkerTable& stepping);
  awaitable<void> leave();

 private:
  /// What this worker comes to a sitting for. A sitting is the meetings from a first arrival until a view says resume.
  struct Errand {
    Arrival arrival;
    const WorkerTable* stepping = nullptr;  // If it mends.
    std::vector<std::uint32_t> places;      // Of a new table's tensors.
    GpuAccess gpu;
    std::uint64_t cache_bytes = 0;
    const std::vector<TensorSpec>* initial = nullptr;
    const Snapshot* load = nullptr;
    Snapshot* spare = nullptr;
    bool has_loaded = false;  // Some worker has.
    Snapshot result;
  };

  awaitable<void> connect();
  awaitable<void> reach_shards();
  awaitable<void> time_a_link();
  void tell_shards(const Control& message);
  void log_transports(const std::vector<const Peer*>& peers) const;
  void require_between_steps() const;
  void require_route(const std::string& table, const Plan& plan) const;
  void require_ready_for_cut(const std::string& state) const;
  [[nodiscard]] TableSpec new_spec(const std::string& name, const Plan& plan) const;
  awaitable<void> enrol(TableSpec spec, Errand& declaration);
  void add_table(const TableSpec& spec, const Errand& declaration);
  awaitable<void> declare_late(TableSpec spec, const Errand& declaration);

  awaitable<void> take_part(Errand& errand);
  void record_plan(const DeclaredTable& table);
  awaitable<void> sit(Errand& errand);
  awaitable<void> meet(const Errand& errand, bool first);
  [[nodiscard]] CopyStatus standing() const;
  awaitable<void> perform(Errand& errand);
  awaitable<void> dismantle();
  awaitable<void> set_aside(WorkerTable& table);
  awaitable<void> restore(WorkerTable& table);
  awaitable<void> take_up_plans();
  awaitable<void> open();
  awaitable<void> load(const Errand& errand);
  awaitable<void> read(Errand& errand);

  void on_message(Peer& peer, Control message) override;
  void on_coordinator_message(Control message);
  void on_view(View view);
  void on_shard_lost(std::uint32_t shard);
  void on_table_message(Peer& peer, const Header& header, Lease lease) override;
  void on_peer_lost(Peer& peer, const Error& error) override;
  void on_tick(Duration elapsed) override;
  [[nodiscard]] bool is_in_job() const override { return !late_; }

  Peer* coordinator_ = nullptr;
  std::vector<Peer*> shards_;
  std::set<std::uint32_t> lost_shards_;  // The shards for which the view has a dead address.
  std::vector<std::unique_ptr<DeclaredTable>> tables_;
  std::vector<WorkerTable*> dense_;  // Each table is also in one of these.
  std::vector<WorkerRows*> sparse_;
  LinkProbe probe_;
  std::optional<LinkSpeed> link_speed_;
  ProgressMeter progress_;

  View view_;
  std::vector<Rank> survivors_;
  std::atomic<std::size_t> live_workers_ = 0;
  std::uint32_t lost_ = 0;
  std::vector<std::string> states_;
  bool awaits_view_ = false;
  bool at_cut_ = false;
  bool calls_cut_ = false;
  bool asked_to_stop_ = false;
  bool is_blocked_ = false;

  bool late_;  // Until its first cut is over.
  std::optional<Welcome> welcome_;

  // The coordinator says whether the shard is lost or this worker is; this is the error if it never does.
  std::optional<Error> lost_shard_;
  Duration lost_shard_for_{};

  Neighbours neighbours_{*this};
  std::string address_;  // Empty until a ring needs it.
  bool ring_broken_ = false;
  bool failed_to_dial_ = false;
  bool holds_weights_ = !late_;
  std::map<std::size_t, TableState> kept_;  // By table, from one route for the next.
  CopyStatus standing_;
};

}  // namespace paceline
