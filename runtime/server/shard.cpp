#include "runtime/server/shard.hpp"

#include <map>
#include <set>

#include "base/resources.hpp"
#include "runtime/checkpoint/partition_service.hpp"
#include "runtime/server/shard_rows.hpp"
#include "runtime/server/shard_table.hpp"

namespace paceline {
namespace {

// Owns chunks and rows, and applies the workers' updates to them.
class Shard final : public Role {
 public:
  Shard(Environment environment, const Options& options)
      : Role(std::move(environment), options, {RoleKind::shard, options.rank, std::max(options.shard_threads, 1U)}) {}

  awaitable<void> run(OnListening on_listening) { return start(serve(std::move(on_listening))); }

 private:
  awaitable<void> serve(OnListening on_listening) {
    const Identity coordinator{RoleKind::coordinator};
    coordinator_ = co_await reach(coordinator, options().coordinator, Transport::tcp, options().timeouts.join);
    Hello greeting = hello();
    greeting.address = listen_for_workers(*coordinator_);
    if (on_listening) on_listening(greeting.address);
    coordinator_->send(greeting);
    co_await until([this] { return dismissed_; });
    record_traffic();
    close_event_log();
    co_await finish();
  }

  void on_message(Peer& peer, Control message) override {
    if (dismissed_) return;
    if (&peer != coordinator_) return relay(peer, message, workers_) ? void() : on_worker_message(peer, message);
    if (const auto* view = std::get_if<View>(&message)) return on_view(*view);
    if (const auto* eviction = std::get_if<Eviction>(&message)) return fence(eviction->rank);
    if (auto* welcome = std::get_if<Welcome>(&message); welcome != nullptr && workers_.empty()) {
      specs_ = std::move(welcome->tables);
      return;
    }
    if (!std::holds_alternative<Leave>(message)) throw out_of_turn();
    dismissed_ = true;
    peer.expect_end();
  }

  void on_view(const View& view) {
    if (view.workers < workers_.size() ||
        (options().rank >= view.shards.size() && (view.task <= Task::open || view.new_table || workers_.empty())) ||
        view.clocks.size() != specs_.size() + (view.new_table ? 1 : 0)) {
      throw out_of_turn();
    }
    const bool is_first = workers_.empty();
    workers_.resize(view.workers);
    epoch_ = view.epoch;
    own_fault([&] {
      // A worker's Rest may come after this view.
      for (auto& [index, table] : tables_) table->drain();
      if (view.new_table) specs_.push_back(*view.new_table);
      for (std::size_t index = 0; index < specs_.size(); ++index) {
        if (is_first || (view.new_table && index + 1 == specs_.size())) take_up(index, view);
      }
      for (const Replan& replan : view.replans) {
        if (replan.since != view.epoch && !is_first) continue;
        take_plan(replan, view, !is_first);
      }
      if (view.task > Task::restore) service_.retired.clear();
      for (auto& [index, table] : tables_) table->on_view(view);
      // The coordinator may not have heard yet of a worker that we lost. Until it has, all shards keep that one's
      // state.
      for (const Rank worker : view.members) {
        if (fenced_.contains(worker)) remove(worker);
      }
    });
    if (ending()) return;
    check_time(*coordinator_);
    coordinator_->send(ViewSeen{epoch_});
  }

  void take_up(std::size_t index, const View& view) {
    const TableSpec& spec = specs_[index];
    if (spec.plan.consistency.on_ring) return;
    if (spec.rows) row_budget_.limit_bytes = share_of_host(usable_memory_bytes(), view.shards, options().rank);
    tables_.emplace(index, spec.rows ? make_shard_rows(*this, index, spec, row_budget_)
                                     : std::make_unique<ShardTable>(*this, index, spec, view.shards.size()));
  }

  // A table that moves to a ring stays here unused, since its lanes cannot be opened twice.
  void take_plan(const Replan& replan, const View& view, bool has_state) {
    specs_[replan.table].plan = replan.plan;
    if (!tables_.contains(replan.table)) return take_up(replan.table, view);
    const auto old = dynamic_cast<ShardTable&>(*tables_[replan.table]).take_plan(replan.plan);
    old->set_members(view.workers, view.members);
    old->retire(replan.plan);
    if (has_state) service_.retired[replan.table] = old;
  }

  void on_call(const Caller& caller, const Call& call) {
    const auto* restart = std::get_if<Restart>(&call.request);
    if (restart != nullptr && tables_.contains(restart->table)) tables_[restart->table]->set_samples(restart->samples);
    service_.serve(caller, call.request);
    for (auto& [index, table] : tables_) table->on_export();
  }

  // From here on, nothing that the worker has sent or will send is read. Its peer, if it has one, goes when the link
  // ends, and with it the worker's memory that was mapped here.
  Peer* remove(Rank worker) {
    fenced_.insert(worker);
    service_.unpin(worker);
    for (auto& [index, table] : tables_) table->on_departure(worker);
    Peer* peer = worker.value < workers_.size() ? std::exchange(workers_[worker.value], nullptr) : nullptr;
    if (peer != nullptr) peer->dismiss();
    return peer;
  }

  void fence(Rank worker) {
    if (Peer* peer = remove(worker)) peer->link().fail(running_error("it was evicted"));
  }

  // The coordinator then drops the worker or this shard, so there is no need to wait for it.
  void on_peer_lost(Peer& peer, const Error& error) override {
    if (&peer == coordinator_) return Role::on_peer_lost(peer, error);
    const Rank worker{peer.rank()};
    Eviction report{worker, error.what()};
    for (const Peer* other : workers_) {
      if (other != nullptr && other->is_silent(options().timeouts.silence))
        report.also_silent.push_back(Rank{other->rank()});
    }
    coordinator_->send(report);
    events().record(EventLog::Eviction{age(), worker, error.what()});
    fence(worker);
  }

  void on_worker_message(Peer& peer, const Control& message) {
    const Rank worker{peer.rank()};
    if (const auto* greeting = std::get_if<Hello>(&message);
        greeting != nullptr && greeting->kind == RoleKind::worker) {
      if (fenced_.contains(Rank{greeting->rank})) throw out_of_turn();
      admit(peer, *greeting, workers_);
    } else if (const auto* attach = std::get_if<Attach>(&message);
               attach != nullptr && tables_.contains(attach->table)) {
      own_fault([&] { tables_.at(attach->table)->attach(peer, attach->weights); });
    } else if (const auto* rest = std::get_if<Rest>(&message)) {
      // The view that ends this cut may have come first, by the coordinator's link.
      if (rest->epoch != epoch_) return;
      for (auto& [index, table] : tables_) table->on_rest(worker);
    } else if (const auto* call = std::get_if<Call>(&message)) {
      is_outdated(*call, epoch_) ? Caller(peer, *call).reply() : on_call(Caller(peer, *call), *call);
    } else if (std::holds_alternative<Leave>(message)) {
      remove(worker);
    } else {
      throw out_of_turn();
    }
  }

  void on_table_message(Peer& peer, const Header& header, Lease lease) override {
    const auto table = tables_.find(table_of_lane(header.lane));
    if (&peer == coordinator_ || table == tables_.end()) throw out_of_turn();
    table->second->on_request(Rank{peer.rank()}, header, std::move(lease));
  }

  // For work that can run out of memory, which must not be blamed on the peer that asked for it.
  void own_fault(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& error) {
      const auto* ours = dynamic_cast<const Error*>(&error);
      abort(Error(fmt::format("{} cannot set up a table: {}", name(), error.what()),
                  ours != nullptr ? ours->kind() : Error::Kind::running));
    }
  }

  void on_tick(Duration /*elapsed*/) override {
    if (!workers_.empty() && !dismissed_) check_time(*coordinator_);
  }

  void before_flush() override { record_traffic(); }

  void record_traffic() {
    EventLog::Traffic traffic{.at = age()};
    for (auto& [index, table] : tables_) {
      traffic.bytes_in += table->bytes_in();
      traffic.bytes_out += table->bytes_out();
    }
    events().record(traffic);
  }

  Peer* coordinator_ = nullptr;
  std::vector<Peer*> workers_;
  std::vector<TableSpec> specs_;
  RowBudget row_budget_;
  std::map<std::size_t, std::unique_ptr<ServedTable>> tables_;  // Those that have ever been on shards.
  PartitionService service_{
      *this, [this](std::uint32_t table) { return tables_.contains(table) ? tables_[table]->partition() : nullptr; }};
  std::set<Rank> fenced_;
  Epoch epoch_;
  bool dismissed_ = false;
};

}  // namespace

awaitable<void> run_shard(Environment environment, Options options, OnListening on_listening,
                          std::weak_ptr<Role>* role) {
  const auto shard = std::make_shared<Shard>(std::move(environment), options);
  if (role != nullptr) *role = shard;
  co_await shard->run(std::move(on_listening));
}

}  // namespace paceline
