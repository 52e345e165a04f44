#include "runtime/shard/shard_table.hpp"

namespace paceline {
namespace {

// Owns chunks, and applies the workers' updates to them.
class Shard final : public Role {
 public:
  Shard(Environment environment, Options options) : Role(std::move(environment), std::move(options), RoleKind::shard) {}

  awaitable<void> run(OnListening on_listening) { return start(serve(std::move(on_listening))); }

 private:
  awaitable<void> serve(OnListening on_listening) {
    const Identity coordinator{RoleKind::coordinator};
    coordinator_ = co_await reach(coordinator, options().coordinator, Transport::tcp, options().timeouts.join);
    const auto& route = coordinator_->link().info().local_host;
    const auto wanted = options().address.empty() ? Address{route} : Address::parse(options().address);
    auto address = Address::parse(listen(wanted, options().transport));
    if (address.host == "0.0.0.0" || address.host == "::") address.host = route;  // Nobody can dial "every address".

    Hello greeting = hello();
    greeting.address = address.text();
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
    if (view.workers != workers_.size() || view.clocks.size() != tables_.size() + (view.new_table ? 1 : 0)) {
      throw out_of_turn();
    }
    generation_ = view.generation;
    if (view.new_table) {
      own_fault([&] { tables_.push_back(std::make_unique<ShardTable>(*this, tables_.size(), *view.new_table, view)); });
    }
    if (ending()) return;
    for (const auto& table : tables_) table->on_view(view);
    record_traffic();
    coordinator_->send(ViewSeen{generation_});
  }

  void on_worker_message(Peer& peer, const Control& message) {
    const Rank worker{peer.rank()};
    if (const auto* greeting = std::get_if<Hello>(&message);
        greeting != nullptr && greeting->kind == RoleKind::worker) {
      admit(peer, *greeting, workers_);
    } else if (const auto* attach = std::get_if<Attach>(&message);
               attach != nullptr && attach->table < tables_.size()) {
      own_fault([&] { tables_[attach->table]->attach(peer, attach->weights); });
    } else if (const auto* rest = std::get_if<Rest>(&message)) {
      // The view that ends this cut may have come first, by the coordinator's link.
      if (rest->generation != generation_) return;
      for (const auto& table : tables_) table->on_rest(worker);
    } else if (std::holds_alternative<Farewell>(message)) {
      peer.expect_end();
      for (const auto& table : tables_) table->on_leave(worker);
    } else {
      throw out_of_turn();
    }
  }

  void on_table_message(Peer& peer, const Header& header, Lease lease) override {
    const auto table = table_of_lane(header.lane);
    if (&peer == coordinator_ || table >= tables_.size()) throw out_of_turn();
    tables_[table]->on_request(Rank{peer.rank()}, header.as<ChunkRequest>(), std::move(lease));
  }

  void on_tick(Duration elapsed) override {
    for (const auto& table : tables_) table->tick(elapsed);
  }

  // For work that can run out of memory, which must not be blamed on the peer that asked for it.
  void own_fault(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& error) {
      abort(running_error("{} cannot set up a table: {}", name(), error.what()));
    }
  }

  void record_traffic() {
    EventLog::Traffic traffic{.at = age()};
    for (const auto& table : tables_) {
      traffic.bytes_in += table->bytes_in();
      traffic.bytes_out += table->bytes_out();
    }
    events().record(traffic);
  }

  Peer* coordinator_ = nullptr;
  std::vector<Peer*> workers_;
  std::vector<std::unique_ptr<ShardTable>> tables_;
  Generation generation_;
  bool dismissed_ = false;
};

}  // namespace

awaitable<void> run_shard(Environment environment, Options options, OnListening on_listening) {
  const auto shard = std::make_shared<Shard>(std::move(environment), std::move(options));
  co_await shard->run(std::move(on_listening));
}

awaitable<void> run_shard(Options options, OnListening on_listening) {
  const Environment environment = co_await host_environment(options.log);
  co_await run_shard(environment, options, on_listening);
}

}  // namespace paceline
