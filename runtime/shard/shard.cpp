#include <map>

#include "runtime/link_probe.hpp"
#include "runtime/shard/shard_table.hpp"

namespace paceline {
namespace {

// Owns chunks, and applies the workers' updates to them.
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
    co_await finish();
  }

  void on_message(Peer& peer, Control message) override {
    if (dismissed_) return;
    if (&peer != coordinator_) return on_worker_message(peer, message);
    if (const auto* view = std::get_if<View>(&message)) return on_view(*view);
    if (!std::holds_alternative<Farewell>(message)) throw out_of_turn();
    dismissed_ = true;
    peer.expect_end();
  }

  void on_view(const View& view) {
    if (workers_.empty()) workers_.resize(view.workers);
    if (view.workers != workers_.size() || view.clocks.size() != table_count_ + (view.new_table ? 1 : 0)) {
      throw out_of_turn();
    }
    generation_ = view.generation;
    if (view.new_table && !view.new_table->plan.consistency.on_ring) {
      own_fault([&] { tables_.try_emplace(table_count_, *this, table_count_, *view.new_table, view); });
    }
    table_count_ = view.clocks.size();
    if (ending()) return;
    for (auto& [index, table] : tables_) table.on_view(view);
    record_traffic();
    coordinator_->send(ViewSeen{generation_});
  }

  void on_worker_message(Peer& peer, const Control& message) {
    const Rank worker{peer.rank()};
    if (const auto* greeting = std::get_if<Hello>(&message);
        greeting != nullptr && greeting->kind == RoleKind::worker) {
      admit(peer, *greeting, workers_);
    } else if (const auto* attach = std::get_if<Attach>(&message);
               attach != nullptr && tables_.contains(attach->table)) {
      own_fault([&] { tables_.at(attach->table).attach(peer, attach->weights); });
    } else if (const auto* rest = std::get_if<Rest>(&message)) {
      // The view that ends this cut may have come first, by the coordinator's link.
      if (rest->generation != generation_) return;
      for (auto& [index, table] : tables_) table.on_rest(worker);
    } else if (std::holds_alternative<Probe>(message)) {
      probes_.try_emplace(&peer, peer);
    } else if (std::holds_alternative<Farewell>(message)) {
      peer.expect_end();
      for (auto& [index, table] : tables_) table.on_leave(worker);
    } else {
      throw out_of_turn();
    }
  }

  void on_table_message(Peer& peer, const Header& header, Lease lease) override {
    if (header.lane == probe_lane && probes_.contains(&peer)) {
      lease.drop();
      return probes_.at(&peer).answer();
    }
    const auto table = tables_.find(table_of_lane(header.lane));
    if (&peer == coordinator_ || table == tables_.end()) throw out_of_turn();
    table->second.on_request(Rank{peer.rank()}, header.as<ChunkRequest>(), std::move(lease));
  }

  void on_tick(Duration elapsed) override {
    for (auto& [index, table] : tables_) table.tick(elapsed);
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

  void record_traffic() {
    EventLog::Traffic traffic{.at = age()};
    for (auto& [index, table] : tables_) {
      traffic.bytes_in += table.bytes_in();
      traffic.bytes_out += table.bytes_out();
    }
    events().record(traffic);
  }

  Peer* coordinator_ = nullptr;
  std::vector<Peer*> workers_;
  std::map<std::size_t, ShardTable> tables_;  // Those on a ring are counted, but not here.
  std::map<const Peer*, ProbeTarget> probes_;
  std::size_t table_count_ = 0;
  Generation generation_;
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
