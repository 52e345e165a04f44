#pragma once

#include <paceline/worker.hpp>

#include "runtime/checkpoint/partition_service.hpp"
#include "runtime/checkpoint/transfer.hpp"
#include "runtime/client/host_reducer.hpp"
#include "runtime/client/progress_meter.hpp"
#include "runtime/client/worker_table.hpp"
#include "runtime/collective/neighbours.hpp"

namespace paceline {

class WorkerRows;

/// What stands behind Worker: its Router, its Group and its tables. barrier.cpp has what it does at a barrier,
/// moving.cpp how tables get other owners, and declaring.cpp how it gets its tables. Callers of its coroutines keep it
/// alive.
class WorkerRole final : public Role {
 public:
  /// What a worker comes to a barrier for, and what it takes away.
  struct Purpose {
    Arrival arrival;
    const SavedState* load = nullptr;              // See open_state().
    std::optional<std::vector<std::string>> pins;  // Tables; with none, all.
    std::shared_ptr<PinnedTables> pinned;
    std::optional<Snapshot> snapshot;       // Of those. It comes with memory to use again.
    const WorkerTable* stepping = nullptr;  // If it repairs a ring.
    std::vector<std::uint32_t> places;      // Of a new table's tensors.
    GpuAccess gpu;
    std::uint64_t cache_bytes = 0;
  };

  static awaitable<Worker> join(Environment environment, Options options);
  [[nodiscard]] static const std::shared_ptr<WorkerRole>& of(const Worker& worker) { return worker.role_; }

  WorkerRole(Environment environment, const Options& options);

  [[nodiscard]] const std::vector<Peer*>& shards() const { return router_.shards(); }
  [[nodiscard]] std::string name_of_owner(std::size_t owner) const {
    return router_.name_of(router_.partitions().first + static_cast<std::uint32_t>(owner));
  }
  awaitable<void> flush_shards() { return router_.flush_shards(); }
  [[nodiscard]] Failovers failovers() const {
    return {view().shards_lost, view().coordinators_lost, seconds(router_.longest_stall())};
  }
  [[nodiscard]] Group& group() { return group_; }
  [[nodiscard]] const View& view() const { return group_.view(); }
  /// Whether that member has neither left nor been evicted.
  [[nodiscard]] bool is_live(Rank rank) const { return std::ranges::binary_search(router_.workers(), rank); }
  [[nodiscard]] Neighbours& neighbours() { return neighbours_; }
  [[nodiscard]] HostReducer& host_reducer(const WorkerTable& table) { return host_reducers_.at(table.index()); }
  [[nodiscard]] ProgressMeter& progress() { return progress_; }
  [[nodiscard]] const std::vector<std::string>& states() const { return states_; }
  awaitable<Peer*> link_to(Rank rank) { return neighbours_.link_to(rank, late_); }
  /// The shards, then the other workers that there are links to.
  [[nodiscard]] std::vector<const Peer*> data_peers() const;
  [[nodiscard]] bool is_at_cut() const { return at_cut_; }
  /// Throws Error unless the user may start something now.
  void require_usable() const;
  [[nodiscard]] Group& collectives() { return require_usable(), group_; }

  void call_cut() { calls_cut_ = true; }
  /// For a program that deals its data again only at a cut.
  void call_cut_at_evictions() { cuts_at_evictions_ = true; }
  /// Before a table is declared, and for a program that makes a step again if any chunk of it is dropped. See
  /// HostReducer.
  void reduce_on_host() { host_peers_.listen(); }
  [[nodiscard]] bool calls_cut() const { return calls_cut_; }
  /// Whether the program waits for other ranks outside this job, which the job's status then shows.
  void set_blocked(bool is_blocked) { is_blocked_ = is_blocked; }
  [[nodiscard]] bool asked_to_stop() const { return asked_to_stop_; }

  awaitable<Table> declare(std::string name, std::vector<TensorSpec> tensors, Plan plan, std::optional<Gpu> gpu);
  awaitable<std::shared_ptr<WorkerRows>> declare_sparse(std::string name, RowSpec rows, bool holds_integers, Plan plan);
  awaitable<void> cut(std::string state, Purpose& purpose);
  awaitable<void> replan(std::shared_ptr<WorkerTable> table, Plan plan, std::string state);
  /// Comes to a barrier from out of a step on a broken ring, and forms a new one. Returns whether some survivor had
  /// finished that step.
  awaitable<bool> repair_ring(const WorkerTable& stepping);
  awaitable<void> leave();

  /// Runs `open` on a thread. Throws Error unless the result can be loaded. A table that it may lack stays as it is.
  awaitable<SavedState> open_state(std::function<SavedState()> open, bool may_lack_tables);
  /// These two take no barrier, and are for when no worker pushes. The second is for sparse tables.
  awaitable<std::shared_ptr<PinnedTables>> pin(std::vector<std::string> tables);
  awaitable<void> install_rows(const SavedState& saved);

 private:
  /// A table that is on its way to other owners.
  struct Moving {
    bool is_known = false;  // A late worker knows none of this.
    std::shared_ptr<Arena> weights;
    std::uint64_t samples = 0;
    std::optional<PlacedTable> source;  // Where its state lies, unless it has none yet.
  };

  awaitable<void> connect();
  void require_between_steps() const;
  void require_route(const std::string& table, const Plan& plan) const;
  [[nodiscard]] PlacedTable placed(const DeclaredTable& table) const;
  /// With no names, all.
  [[nodiscard]] std::vector<PlacedTable> placed(const std::vector<std::string>& names) const;
  [[nodiscard]] TableSpec new_spec(const std::string& name, const Plan& plan) const;
  awaitable<void> register_table(TableSpec spec, Purpose& declaration);
  void add_table(const TableSpec& spec, const Purpose& declaration);

  awaitable<void> take_part(Purpose& purpose);
  void record_plan(const DeclaredTable& table);
  awaitable<void> barrier(Purpose& purpose);
  awaitable<void> arrive(Arrival arrival, const Purpose& purpose, bool is_first);
  void rest();
  /// Returns whether some replica of this worker's has diverged.
  awaitable<bool> finish_exchanges();
  awaitable<void> ask_to_leave();
  awaitable<void> close_routes(const Purpose& purpose);
  awaitable<void> begin_move(WorkerTable& table, Moving& moving, bool is_new);
  void take_up_plans();
  awaitable<void> open_routes();
  awaitable<void> fill_tables(const Purpose& purpose);
  [[nodiscard]] std::optional<PlacedTable> copies_left_of(PlacedTable ring) const;
  awaitable<void> restore(const DeclaredTable& table, const Moving& moving);
  awaitable<void> read(Purpose& purpose);

  void on_message(Peer& peer, Control message) override;
  void on_coordinator_message(Control message);
  void on_shard_linked(std::uint32_t owner);
  void on_rejoin();
  void start_spare_shard();
  void on_call(const Caller& caller, Call call);
  void on_table_message(Peer& peer, const Header& header, Lease lease) override;
  void on_peer_lost(Peer& peer, const Error& error) override;
  void on_tick(Duration elapsed) override;
  [[nodiscard]] bool is_in_job() const override { return !late_; }

  Router router_;
  Group group_{router_};
  Neighbours neighbours_;
  HostPeers host_peers_;
  ProgressMeter progress_;
  std::vector<std::unique_ptr<DeclaredTable>> tables_;
  std::vector<WorkerTable*> dense_;  // Each table is also in one of these.
  std::vector<WorkerRows*> sparse_;
  std::map<std::size_t, HostReducer> host_reducers_;  // For each dense table.
  PartitionService service_;
  std::optional<LinkSpeed> link_speed_;
  std::string address_;  // Empty until a ring needs it.

  std::vector<std::string> states_;
  bool at_cut_ = false;
  bool calls_cut_ = false;
  bool cuts_at_evictions_ = false;
  bool asked_to_stop_ = false;
  bool is_blocked_ = false;
  bool late_;  // Until its first cut is over.
  bool has_ring_weights_ = !late_;
  std::optional<Welcome> welcome_;
  std::map<std::size_t, Moving> moving_;  // By table, from `close` until they are restored.
  CopyStatus copy_;
  Epoch rested_in_;
  std::optional<Leave> leave_;  // Until it is answered.
  bool has_left_ = false;
  bool has_spare_ = false;
};

}  // namespace paceline
