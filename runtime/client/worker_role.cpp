#include "runtime/client/worker_role.hpp"

#include <algorithm>
#include <map>

#include <fmt/ranges.h>

#include "runtime/client/sparse_state.hpp"
#include "runtime/client/table_state.hpp"

namespace paceline {
namespace {

constexpr std::size_t max_state_bytes = std::size_t{1} << 20;

// Only a role on the coordinator's host gives "every address" as its own.
std::string dialable(const std::string& text, const Peer& coordinator) {
  Address address = Address::parse(text);
  if (address.is_wildcard()) address.host = coordinator.link().info().remote_host;
  return address.text();
}

}  // namespace

WorkerRole::WorkerRole(Environment environment, const Options& options)
    : Role(std::move(environment), options, {RoleKind::worker, options.rank}),
      late_(options.rank == Options::next_rank) {}

awaitable<Worker> WorkerRole::join(Environment environment, Options options) {
  const auto role = std::make_shared<WorkerRole>(std::move(environment), options);
  co_await role->start(role->connect());
  co_return Worker(role);
}

awaitable<void> WorkerRole::connect() {
  const Timeouts& timeouts = options().timeouts;
  const Identity coordinator{RoleKind::coordinator};
  coordinator_ = co_await reach(coordinator, options().coordinator, Transport::tcp, timeouts.join);
  coordinator_->send(hello());
  awaits_view_ = !late_;
  co_await until([this] { return late_ ? welcome_.has_value() : !awaits_view_; }, timeouts.join + timeouts.silence,
                 [this] {
                   return fmt::format("{} did not start the job in time; see that every worker and shard runs",
                                      coordinator_->name());
                 });
  if (welcome_) co_return take_rank(welcome_->rank.value);
  co_await reach_shards();
  if (options().rank == 0) co_await time_a_link();
}

awaitable<void> WorkerRole::reach_shards() {
  shards_.resize(view_.shards.size());
  std::vector<const Peer*> reached;
  for (std::uint32_t rank = 0; rank < shards_.size(); ++rank) {
    if (shards_[rank] != nullptr) continue;
    const Identity identity{RoleKind::shard, rank, view_.shard_threads};
    shards_[rank] = co_await reach(identity, dialable(view_.shards[rank], *coordinator_), options().transport,
                                   options().timeouts.silence, [this, rank] { return lost_shards_.contains(rank); });
    if (lost_shards_.contains(rank)) on_shard_lost(rank);
    if (shards_[rank] != nullptr) shards_[rank]->send(hello());
    reached.push_back(shards_[rank]);
  }
  std::erase_if(reached,
                [this](const Peer* peer) { return peer == nullptr || std::ranges::count(shards_, peer) == 0; });
  log_transports(reached);
}

void WorkerRole::tell_shards(const Control& message) {
  for (Peer* shard : shards_) {
    if (shard != nullptr) shard->send(message);
  }
}

// RDMA networks lose nothing, and within a host there is no switch.
awaitable<void> WorkerRole::time_a_link() {
  const auto shard = std::ranges::find_if(shards_, [](const Peer* peer) {
    const LinkInfo& info = peer->link().info();
    return info.transport == Transport::tcp && info.local_host != info.remote_host;
  });
  if (shard == shards_.end()) co_return;
  const LinkSpeed speed = co_await probe_.run(*this, **shard);
  link_speed_ = speed;
  log(Severity::info, fmt::format("the link from {} to {} carries about {:.0f} Mbit/s", name(), (*shard)->name(),
                                  speed.bytes_per_second * 8e-6));
}

std::uint32_t WorkerRole::place() const {
  return static_cast<std::uint32_t>(std::ranges::find(view_.members, Rank{options().rank}) - view_.members.begin());
}

// The higher rank dials.
awaitable<Peer*> WorkerRole::link_to(Rank rank) {
  const Identity identity{RoleKind::worker, rank.value};
  const auto slot = [&]() -> Peer*& { return neighbours_.slots()[rank.value]; };
  if (slot() == nullptr && rank.value < options().rank) {
    try {
      Peer* peer = co_await reach(identity, dialable(view_.addresses.at(rank.value), *coordinator_),
                                  options().transport, options().timeouts.silence, [this] { return ring_broken_; });
      Hello greeting = hello();
      greeting.epoch = view_.epoch;
      if (peer != nullptr) peer->send(greeting);
      if (peer != nullptr) log_transports({peer});
      slot() = peer;
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::input || failure() || late_) throw;
      // The second time, the fault is more likely here than at two others.
      if (std::exchange(failed_to_dial_, true)) drop_out(error);
      if (!ending()) coordinator_->send(Eviction{rank, error.what(), view_.epoch});
    }
  }
  co_await neighbours_.until(
      [&] { return slot() != nullptr; },
      [&] { return fmt::format("{} did not connect to {}; look at that process", identity.name(), name()); });
  co_return slot();
}

void WorkerRole::break_ring() {
  ring_broken_ = true;
  for (const auto& table : dense_) table->on_ring_broken();
  notify();
}

std::vector<const Peer*> WorkerRole::data_peers() const {
  std::vector<const Peer*> peers;
  std::ranges::copy_if(shards_, std::back_inserter(peers), std::identity());
  std::ranges::copy_if(neighbours_.slots(), std::back_inserter(peers), std::identity());
  return peers;
}

void WorkerRole::log_transports(const std::vector<const Peer*>& peers) const {
  std::map<std::string, std::vector<std::string>> routes;
  for (const Peer* peer : peers) {
    const LinkInfo& info = peer->link().info();
    auto& names = routes[fmt::format("{}: {}", to_string(info.transport), info.reason)];
    auto peer_name = peer->identity().value_or(Identity{}).name();
    if (names.empty() || names.back() != peer_name) names.push_back(std::move(peer_name));
  }
  for (const auto& [route, names] : routes) {
    log(Severity::info, fmt::format("{} reaches {} over {}", name(), fmt::join(names, ", "), route));
  }
}

std::string WorkerRole::overdue(const std::string& awaited) const {
  return fmt::format("{} has waited {:g} s for {}; look at that process, or raise the wait timeout", name(),
                     seconds(backstop()), awaited);
}

void WorkerRole::require_usable() const {
  if (const auto& error = failure()) throw Error(*error);
  if (ending()) throw input_error("{} has left its job", name());
  if (at_cut_) throw input_error("{} is at a cut; wait for that call to return", name());
  if (late_) throw input_error("{} joins late, and must first declare all of the job's tables", name());
}

void WorkerRole::require_between_steps() const {
  if (!late_ || ending() || at_cut_) require_usable();
  for (const auto& table : tables_) table->require_idle();
}

void WorkerRole::require_route(const std::string& table, const Plan& plan) const {
  if (plan.consistency.on_ring || !shards_.empty() || late_) return;
  throw input_error("table '{}' needs a shard, and the job has none; give it one, or use allreduce()", table);
}

void WorkerRole::require_ready_for_cut(const std::string& state) const {
  require_usable();
  require_between_steps();
  if (state.size() > max_state_bytes) throw input_error("a worker's state at a cut is at most 1 MiB");
}

awaitable<Snapshot> WorkerRole::cut(std::string state, Snapshot* spare, const Snapshot* load) {
  require_ready_for_cut(state);
  for (std::size_t index = 0; load != nullptr && index < dense_.size(); ++index) {
    const auto found = load->tables.find(dense_[index]->spec().name);
    if (found == load->tables.end()) throw input_error("the snapshot has no table '{}'", dense_[index]->spec().name);
    require_fit(*dense_[index], found->second);
  }
  for (WorkerRows* table : sparse_) {
    if (const SparseState* rows = state_in(load, *table)) co_await require_fit(*table, *rows);
  }
  Errand errand{.arrival = {.loads = load != nullptr, .state = std::move(state), .copies_out = spare != nullptr},
                .load = load,
                .spare = spare};
  co_await or_abort(take_part(errand));
  errand.result.workers = states_;
  co_return std::move(errand.result);
}

void WorkerRole::require_sparse_tables(const Snapshot& snapshot) const {
  for (const WorkerRows* table : sparse_) {
    if (state_in(&snapshot, *table) == nullptr)
      throw input_error("the snapshot has no sparse table '{}'", table->spec().name);
  }
}

awaitable<void> WorkerRole::replan(std::shared_ptr<WorkerTable> table, Plan plan, std::string state) {
  require_ready_for_cut(state);
  if (&table->role() != this) throw input_error("table '{}' is another worker's", table->spec().name);
  validate(plan);
  require_route(table->spec().name, plan);
  const auto [codec, share] = table->spec().plan.consistency.compression;
  if (const Compression& wanted = plan.consistency.compression;
      wanted.codec != codec || (codec == Codec::top_k && wanted.share != share)) {
    throw input_error("a new plan for table '{}' must keep its compression, which its chunks are cut for",
                      table->spec().name);
  }
  Errand errand;
  errand.arrival.state = std::move(state);
  errand.arrival.replan = {static_cast<std::uint32_t>(table->index()), plan};
  co_await or_abort(take_part(errand));
}

awaitable<void> WorkerRole::leave() {
  require_between_steps();
  close_event_log();
  tell_shards(Leave{});
  neighbours_.halt(true);
  if (!late_) coordinator_->send(Leave{});
  co_await finish();
}

void WorkerRole::on_message(Peer& peer, Control message) {
  if (const auto* greeting = std::get_if<Hello>(&message); greeting != nullptr && greeting->kind == RoleKind::worker) {
    if (neighbours_.is_outdated(greeting->epoch)) throw out_of_turn();
    admit(peer, *greeting, neighbours_.slots());
  } else if (neighbours_.contains(peer)) {
    neighbours_.on_message(peer, std::move(message));
  } else if (&peer == coordinator_) {
    on_coordinator_message(std::move(message));
  } else {
    throw out_of_turn();
  }
}

void WorkerRole::on_coordinator_message(Control message) {
  if (auto* view = std::get_if<View>(&message)) {
    on_view(std::move(*view));
  } else if (const auto* eviction = std::get_if<Eviction>(&message)) {
    if (eviction->rank.value == options().rank) return drop_out(running_error("evicted: {}", eviction->cause));
    events().record(EventLog::Eviction{age(), eviction->rank, eviction->cause});
    live_workers_ -= std::erase(survivors_, eviction->rank);
    ++lost_;
    neighbours_.fence(eviction->rank);
  } else if (std::holds_alternative<Departure>(message)) {
    if (live_workers_ > 1) --live_workers_;  // A late worker can hear of one before its first view.
  } else if (const auto* vacancy = std::get_if<ShardLost>(&message)) {
    on_shard_lost(vacancy->shard);
  } else if (std::holds_alternative<RingLost>(message)) {
    break_ring();
  } else if (std::holds_alternative<CutRequest>(message)) {
    call_cut();
  } else if (std::holds_alternative<Stop>(message)) {
    if (!std::exchange(asked_to_stop_, true)) call_cut();
  } else if (auto* welcome = std::get_if<Welcome>(&message); welcome != nullptr && late_ && !welcome->tables.empty()) {
    welcome_ = std::move(*welcome);
  } else {
    throw out_of_turn();
  }
}

void WorkerRole::on_view(View view) {
  if (!std::exchange(awaits_view_, false) || view.clocks.size() != tables_.size() + (view.new_table ? 1 : 0) ||
      view.workers < view_.workers || std::ranges::count(view.members, Rank{options().rank}) != 1) {
    throw out_of_turn();
  }
  view_ = std::move(view);
  lost_shards_.clear();
  survivors_ = view_.members;
  live_workers_ = survivors_.size();
  lost_ = view_.lost;
  check_time(*coordinator_);
  neighbours_.slots().resize(view_.workers);
  if (view_.task == Task::resume && !view_.mending) calls_cut_ = false;
}

void WorkerRole::on_shard_lost(std::uint32_t shard) {
  lost_shards_.insert(shard);
  lost_shard_.reset();
  lost_shard_for_ = {};
  if (shard >= shards_.size() || shards_[shard] == nullptr) return;
  Peer& peer = *std::exchange(shards_[shard], nullptr);
  peer.dismiss();
  peer.link().fail(running_error("it is to be replaced"));
  for (const auto& table : dense_) table->on_shard_lost();
}

void WorkerRole::on_table_message(Peer& peer, const Header& header, Lease lease) {
  if (header.lane == probe_lane) return probe_.on_answer(*this);
  const auto table = table_of_lane(header.lane);
  if (&peer == coordinator_ || table >= tables_.size()) throw out_of_turn();
  tables_[table]->on_message(peer, header, std::move(lease));
}

// A worker cannot tell a peer's death from its own eviction or a cut link, so it never fails the job for one.
void WorkerRole::on_peer_lost(Peer& peer, const Error& error) {
  if (peer.kind() == RoleKind::worker) {
    coordinator_->send(Eviction{Rank{peer.rank()}, error.what(), view_.epoch});
  } else if (&peer != coordinator_) {
    if (!lost_shard_) lost_shard_ = error;
  } else if (const auto pause = recent_pause(); pause > options().timeouts.silence / 2) {
    drop_out(running_error("evicted: {} was stopped for {:.0f} s, and the job did not wait", name(), seconds(pause)));
  } else {
    drop_out(running_error("{}; look at that process and its host", error.what()));
  }
}

void WorkerRole::on_tick(Duration elapsed) {
  if (lost_shard_) lost_shard_for_ += elapsed;
  if (lost_shard_ && lost_shard_for_ > 2 * options().timeouts.silence) return drop_out(*lost_shard_);
  Activity activity = at_cut_ ? Activity::at_cut : Activity::between_steps;
  for (const auto& table : tables_) activity = std::max(activity, table->activity());
  if (is_blocked_ && activity < Activity::waiting) activity = Activity::blocked;
  // Even at a cut, so that the coordinator knows whose GPU hangs.
  if (std::ranges::any_of(dense_, &WorkerTable::waits_for_gpu)) activity = Activity::computing;
  auto report = progress_.on_tick(elapsed, activity);
  if (survivors_.empty() || !coordinator_->is_flushed()) return;
  check_time(*coordinator_);
  if (!report) return;
  if (!tables_.empty()) {
    report->clock = tables_.front()->clock();
    report->samples = tables_.front()->samples();
  }
  coordinator_->send(*report);
}

}  // namespace paceline
