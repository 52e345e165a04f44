#include "runtime/server/shard.hpp"

#include "base/resources.hpp"
#include "runtime/server/replica.hpp"
#include "runtime/server/shard_rows.hpp"
#include "runtime/server/subscriptions.hpp"

namespace paceline {
namespace {

// Holds the copies of partitions that the coordinator places here, and hands each its messages.
class Shard final : public Role {
 public:
  Shard(Environment environment, const Options& options)
      : Role(std::move(environment), options, {RoleKind::shard, options.rank, std::max(options.shard_threads, 1U)}) {}

  awaitable<void> run(OnListening on_listening) { return start(serve(std::move(on_listening))); }

  void leave() {
    is_leaving_ = true;
    if (options().rank != Options::next_rank) coordinator_.send(Leave());
  }

 private:
  awaitable<void> serve(OnListening on_listening) {
    Hello greeting = co_await coordinator_.connect();
    greeting.address = coordinator_.listen_for_peers();
    if (on_listening) on_listening(greeting.address);
    coordinator_.send(greeting);
    co_await until([this] { return is_dismissed_; });
    subscriptions_.drop_all();
    record_traffic();
    close_event_log();
    co_await finish();
    co_await coordinator_.await_own_coordinator();
  }

  void on_message(Peer& peer, Control message) override {
    if (is_dismissed_) return;
    if (&peer == coordinator_.peer())
      return coordinator_.take(message) ? void() : on_coordinator_message(peer, message);
    if (const auto* greeting = std::get_if<Hello>(&message)) return on_hello(peer, *greeting);
    if (is_outsider(peer)) return subscriptions_.on_message(peer, std::move(message));
    const auto* call = std::get_if<Call>(&message);
    if (const auto* read = call != nullptr ? std::get_if<BackupRead>(&call->request) : nullptr) {
      const Caller caller(peer, *call);
      const auto copy = replicas_.find(read->partition);
      return caller.reply(copy != replicas_.end() ? copy->second->read(caller.rank, call->epoch, *read) : Reply());
    }
    replicas_.at(peer.partition)->on_message(peer, std::move(message));
  }

  void on_coordinator_message(Peer& coordinator, Control& message) {
    if (auto* view = std::get_if<View>(&message)) return on_view(std::move(*view));
    if (auto* placement = std::get_if<Placement>(&message)) {
      placement_ = std::move(*placement);
      follow_placement();
    } else if (const auto* eviction = std::get_if<Eviction>(&message)) {
      if (!context_.gone.insert(eviction->rank).second) return;
      if (has_view()) events().record(EventLog::Eviction{age(), eviction->rank, eviction->cause});
      for (const auto& [partition, replica] : replicas_) replica->on_eviction(eviction->rank);
    } else if (const auto* departure = std::get_if<Departure>(&message)) {
      for (const Rank worker : departure->ranks) {
        if (!context_.gone.insert(worker).second) continue;
        for (const auto& [partition, replica] : replicas_) replica->on_departure(worker);
      }
    } else if (auto* welcome = std::get_if<Welcome>(&message);
               welcome != nullptr && options().rank == Options::next_rank) {
      take_rank(welcome->rank.value, std::max(welcome->shard_threads, 1U));
      context_.tables = std::move(welcome->tables);
      if (is_leaving_) leave();
    } else if (const auto* lost = std::get_if<ShardLost>(&message)) {
      drop_out(eviction_error("{}", lost->cause));
    } else if (std::holds_alternative<Leave>(message)) {
      is_dismissed_ = true;
      coordinator.expect_end();
    } else {
      throw out_of_turn();
    }
  }

  [[nodiscard]] bool has_view() const { return context_.view.epoch != Epoch(); }

  // A new coordinator sends its view again.
  void on_view(View view) {
    const bool is_first = !has_view();
    if (view.epoch > context_.view.epoch) {
      auto& tables = context_.tables;
      if (view.new_table && tables.size() + 1 == view.clocks.size()) tables.push_back(*view.new_table);
      if (tables.size() != view.clocks.size()) throw out_of_turn();
      for (const Replan& replan : view.replans) tables[replan.table].plan = replan.plan;
      context_.view = std::move(view);
    }
    if (is_first) follow_placement();
    report_row_usage();
    check_time(*coordinator_.peer());
    const auto unseen = std::make_shared<std::size_t>(1);
    const auto on_seen = [this, unseen, epoch = context_.view.epoch] {
      if (--*unseen == 0 && !ending()) coordinator_.send(ViewSeen{epoch});
    };
    for (const auto& [partition, replica] : replicas_) {
      if (!replica->is_primary()) continue;
      ++*unseen;
      replica->on_view(on_seen);
    }
    on_seen();
  }

  // A primary or a worker may have heard of a later placement, and come early.
  void follow_placement() {
    if (!has_view() || !placement_.shards.contains(options().rank)) return;
    if (context_.row_budget.limit_bytes == 0) context_.row_budget.limit_bytes = own_share_of_host();
    for (const auto& [partition, replica] : std::map(replicas_)) {
      const auto placed = placement_.partitions.find(partition);
      const bool is_placed = placed != placement_.partitions.end();
      const bool is_early = !replica->is_primary() &&
                            (replica->backup_since() > placement_.revision || (is_placed && replica->has_workers()));
      if (is_early ||
          (is_placed && (placed->second.primary == options().rank || placed->second.backup == options().rank)))
        continue;
      drop(partition);
    }
    for (const auto& [partition, copies] : placement_.partitions) {
      if (copies.primary == options().rank) replica_of(partition).lead(placement_);
    }
  }

  [[nodiscard]] std::uint64_t own_share_of_host() const {
    std::vector<std::string> addresses;
    addresses.reserve(placement_.shards.size());
    for (const auto& [rank, address] : placement_.shards) addresses.push_back(address);
    const auto own = std::distance(placement_.shards.begin(), placement_.shards.find(options().rank));
    return share_of_host(usable_memory_bytes(), addresses, static_cast<std::size_t>(own));
  }

  Replica& replica_of(std::uint32_t partition) {
    auto& replica = replicas_[partition];
    if (!replica) replica = std::make_shared<Replica>(context_, partition);
    return *replica;
  }

  void drop(std::uint32_t partition) {
    dropped_.push_back(std::move(replicas_.extract(partition).mapped()));
    dropped_.back()->add_to(past_traffic_);
    dropped_.back()->close();
  }

  void on_hello(Peer& peer, const Hello& hello) {
    if (hello.kind == RoleKind::client) return on_subscriber(peer, hello);
    peer.partition = hello.partition;
    if (hello.kind == RoleKind::shard && hello.job == options().job) return on_primary(peer, hello);
    if (hello.kind != RoleKind::worker || context_.gone.contains(Rank{hello.rank}) ||
        !placement_.partitions.contains(hello.partition)) {
      throw out_of_turn();
    }
    Replica& replica = replica_of(hello.partition);
    if (admit(peer, hello, replica.slots_for_workers())) replica.on_worker_linked(peer);
  }

  void on_subscriber(Peer& peer, const Hello& hello) {
    if (hello.job != options().job) return turn_away(peer, {hello.kind}, "it belongs to another job");
    if (!subscriptions_.is_full()) return subscriptions_.add(peer);
    turn_away(peer, {hello.kind},
              fmt::format("it has {} subscribers, which is the limit", Subscriptions::max_subscribers));
  }

  // One that has been replaced is refused.
  void on_primary(Peer& peer, const Hello& hello) {
    const auto placed = placement_.partitions.find(hello.partition);
    const bool is_current =
        hello.backup_since > placement_.revision ||
        (placed != placement_.partitions.end() && placed->second.backup_since == hello.backup_since);
    const auto last = replicas_.find(hello.partition);
    if (!is_current || (last != replicas_.end() && (last->second->is_primary() || last->second->has_workers() ||
                                                    last->second->backup_since() >= hello.backup_since))) {
      throw out_of_turn();
    }
    if (last != replicas_.end()) drop(hello.partition);
    peer.identify({RoleKind::shard, hello.rank, std::max(hello.threads, 1U)}, peer.link().info().remote_host);
    replica_of(hello.partition).follow(peer, hello.backup_since);
  }

  void on_table_message(Peer& peer, const Header& header, Lease lease) override {
    if (&peer == coordinator_.peer() || is_outsider(peer)) throw out_of_turn();
    replicas_.at(peer.partition)->on_table_message(peer, header, std::move(lease));
  }

  void on_peer_lost(Peer& peer, const Error& error) override {
    if (is_outsider(peer)) return subscriptions_.drop(peer);
    if (is_dismissed_) return;
    if (&peer == coordinator_.peer()) return coordinator_.on_lost(error);
    replicas_.at(peer.partition)->on_peer_lost(peer, error);
  }

  void on_rejoin() {
    told_usage_ = {};
    for (const auto& [partition, replica] : replicas_) {
      if (replica->is_primary()) replica->report_again();
    }
    if (is_leaving_) leave();
  }

  [[nodiscard]] bool is_in_job() const override { return options().rank != Options::next_rank; }
  [[nodiscard]] bool is_outsider(const Peer& peer) const override { return peer.kind() == RoleKind::client; }

  void on_tick(Duration elapsed) override {
    std::erase_if(dropped_, [](const auto& replica) { return replica->is_closed(); });
    if (is_dismissed_) return;
    coordinator_.on_tick(elapsed);
    if (has_view() && coordinator_.peer() != nullptr) check_time(*coordinator_.peer());
  }

  void before_flush() override {
    record_traffic();
    report_row_usage();
  }

  void report_row_usage() {
    RowUsage usage{0, context_.row_budget.used_bytes, context_.row_budget.limit_bytes};
    for (const auto& [partition, replica] : replicas_)
      usage.primary_bytes += replica->is_primary() ? replica->row_bytes() : 0;
    if (!ending() && !is_dismissed_ && has_view() && std::exchange(told_usage_, usage) != usage)
      coordinator_.send(usage);
  }

  void record_traffic() {
    EventLog::Traffic traffic = past_traffic_;
    traffic.at = age();
    for (const auto& [partition, replica] : replicas_) replica->add_to(traffic);
    events().record(traffic);
  }

  CoordinatorLink coordinator_{*this, RoleKind::shard, [this] { on_rejoin(); }};
  ShardContext context_{*this, coordinator_};
  Placement placement_;
  std::map<std::uint32_t, std::shared_ptr<Replica>> replicas_;  // By partition.
  std::vector<std::shared_ptr<Replica>> dropped_;               // Until their links have ended.
  Subscriptions subscriptions_{context_, placement_, replicas_};
  EventLog::Traffic past_traffic_{};
  RowUsage told_usage_;
  bool is_leaving_ = false;
  bool is_dismissed_ = false;
};

}  // namespace

awaitable<void> run_shard(Environment environment, Options options, OnListening on_listening,
                          std::weak_ptr<Role>* role) {
  const auto shard = std::make_shared<Shard>(std::move(environment), options);
  if (role != nullptr) *role = shard;
  co_await shard->run(std::move(on_listening));
}

void ask_to_leave(Role& shard) { dynamic_cast<Shard&>(shard).leave(); }

}  // namespace paceline
