#include "runtime/client/worker_role.hpp"

#include <algorithm>

#include "runtime/client/gossip_route.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline {
namespace {

constexpr std::size_t max_state_bytes = std::size_t{1} << 20;

}  // namespace

WorkerRole::WorkerRole(Environment environment, const Options& options)
    : Role(std::move(environment), options, {RoleKind::worker, options.rank}),
      router_(*this, {[this](std::uint32_t owner, bool may_still_write) {
                        for (const auto& table : tables_) table->on_shard_lost(owner, may_still_write);
                      },
                      [this](std::uint32_t owner) { on_shard_linked(owner); }, [this] { on_rejoin(); }}),
      neighbours_(router_, group_, [this] { std::ranges::for_each(dense_, &WorkerTable::on_ring_broken); }),
      host_peers_(*this, group_.view(),
                  [this] {
                    for (auto& [table, reducer] : host_reducers_) reducer.on_broken();
                  }),
      service_(*this,
               [this](std::uint32_t table) {
                 return table < tables_.size() ? tables_[table]->partitions() : PartitionService::Copies();
               }),
      late_(options.rank == Options::next_rank) {}

awaitable<Worker> WorkerRole::join(Environment environment, Options options) {
  const auto role = std::make_shared<WorkerRole>(std::move(environment), options);
  co_await role->start(role->connect());
  co_return Worker(role);
}

awaitable<void> WorkerRole::connect() {
  const Hello greeting = co_await router_.coordinator().connect();
  router_.coordinator().send(greeting);
  const auto limit = options().timeouts.join + options().timeouts.silence;
  const auto complaint = [this] {
    return fmt::format("{} did not start the job in time; see that every worker and shard runs",
                       router_.coordinator().name());
  };
  auto starting =
      late_ ? until([this] { return welcome_.has_value(); }, limit, complaint) : group_.barrier({}, limit, complaint);
  co_await std::move(starting);
  if (welcome_) co_return take_rank(welcome_->rank.value);
  co_await router_.reach_shards(view().partitions);
  if (options().rank == 0) link_speed_ = co_await router_.time_a_link();
}

std::vector<const Peer*> WorkerRole::data_peers() const {
  std::vector<const Peer*> peers;
  std::ranges::copy_if(shards(), std::back_inserter(peers), std::identity());
  std::ranges::copy_if(neighbours_.slots(), std::back_inserter(peers), std::identity());
  return peers;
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
  if (group_.is_in_collective()) throw input_error("{} is in a send, receive or reduce; finish that first", name());
}

void WorkerRole::require_route(const std::string& table, const Plan& plan) const {
  if (plan.consistency.on_ring || !shards().empty() || late_) return;
  throw input_error("table '{}' needs a shard, and the job has none; give it one, or use allreduce()", table);
}

PlacedTable WorkerRole::placed(const DeclaredTable& table) const {
  PlacedTable result{static_cast<std::uint32_t>(table.index()), table.spec(), {}, {}, table.clock(), table.samples()};
  for (const Rank rank : view().members) result.members.push_back({RoleKind::worker, rank.value});
  for (std::uint32_t owner = 0; owner < shards().size(); ++owner)
    result.owners.push_back({RoleKind::shard, router_.partitions().first + owner});
  // A view lacks a member of the ring that was lost just before it was sent.
  if (table.spec().plan.consistency.on_ring) result.owners = dynamic_cast<const WorkerTable&>(table).ring();
  return result;
}

std::vector<PlacedTable> WorkerRole::placed(const std::vector<std::string>& names) const {
  std::vector<PlacedTable> tables;
  for (const auto& table : tables_) {
    if (names.empty() || std::ranges::count(names, table->spec().name) > 0) tables.push_back(placed(*table));
  }
  if (tables.size() < names.size())
    throw input_error("a table that is to be pinned is not declared, or is named twice");
  return tables;
}

awaitable<SavedState> WorkerRole::open_state(std::function<SavedState()> open, bool may_lack_tables) {
  require_usable();
  std::vector<TableSpec> specs(tables_.size());
  std::ranges::transform(tables_, specs.begin(), &DeclaredTable::spec);
  SavedState saved;
  co_await offload([&] {
    saved = open();
    for (const TableSpec& spec : specs) {
      if (may_lack_tables ||
          (spec.rows ? saved.outline->sparse_tables.contains(spec.name) : saved.outline->tables.contains(spec.name)))
        continue;
      throw input_error("the snapshot has no {}table '{}'", spec.rows ? "sparse " : "", spec.name);
    }
    require_fit(specs, saved);
  });
  co_return saved;
}

awaitable<std::shared_ptr<PinnedTables>> WorkerRole::pin(std::vector<std::string> tables) {
  if (!at_cut_) require_usable();
  const auto pinned = std::make_shared<PinnedTables>(router_);
  pinned->outline.workers = states_;
  co_await pinned->pin(placed(tables));
  co_return pinned;
}

awaitable<void> WorkerRole::install_rows(const SavedState& saved) {
  require_usable();
  std::vector<PlacedTable> tables;
  for (WorkerRows* table : sparse_) {
    tables.push_back(placed(*table));
    table->set_clock(table->clock());  // That empties its cache.
  }
  // It begins with a reset, so it can be made again after a failover.
  while (true) try {
      co_return co_await install(router_, tables, saved);
    } catch (const PeerLost&) {  // NOLINT(bugprone-empty-catch)
    }
}

awaitable<void> WorkerRole::cut(std::string state, Purpose& purpose) {
  require_usable();
  require_between_steps();
  if (state.size() > max_state_bytes) throw input_error("a worker's state at a cut is at most 1 MiB");
  if (purpose.pins) (void)placed(*purpose.pins);
  purpose.arrival.state = std::move(state);
  co_await or_abort(take_part(purpose));
}

awaitable<void> WorkerRole::replan(std::shared_ptr<WorkerTable> table, Plan plan, std::string state) {
  require_usable();
  if (&table->role() != this) throw input_error("table '{}' is another worker's", table->spec().name);
  validate(plan);
  require_fit_for_halves(table->spec(), plan);
  require_route(table->spec().name, plan);
  const auto [codec, share] = table->spec().plan.consistency.compression;
  if (const Compression& wanted = plan.consistency.compression;
      wanted.codec != codec || (codec == Codec::top_k && wanted.share != share)) {
    throw input_error("a new plan for table '{}' must keep its compression, which its chunks are cut for",
                      table->spec().name);
  }
  if (plan.consistency.fragments != table->spec().plan.consistency.fragments) {
    throw input_error("a new plan for table '{}' must keep its fragments, which its chunks are cut for",
                      table->spec().name);
  }
  Purpose purpose;
  purpose.arrival.replan = {static_cast<std::uint32_t>(table->index()), plan};
  co_await cut(std::move(state), purpose);
}

awaitable<void> WorkerRole::leave() {
  require_between_steps();
  service_.unpin(Rank{options().rank});
  co_await wait_for([this] { return !service_.has_pins(); }, "a worker that saves its partitions");
  if (!late_) co_await ask_to_leave();
  close_event_log();
  router_.tell_shards(Leave());
  co_await finish();
  if (!has_spare_) co_await router_.coordinator().await_own_coordinator();  // Or it runs until the job ends.
}

// One that has the last copy of a ring's partition, or a replica under gossip, must first hand that on. But the others
// may be waiting for this very call to return, so it waits for them only so long.
awaitable<void> WorkerRole::ask_to_leave() {
  for (bool has_replica = std::ranges::any_of(dense_, &WorkerTable::gossips); !has_left_; has_replica = false) {
    at_cut_ = true;
    for (WorkerRows* table : sparse_) co_await table->finish_prefetches();
    rest();
    const bool has_diverged = co_await finish_exchanges();
    neighbours_.halt(true);
    events().flush();
    router_.coordinator().send(leave_.emplace(Leave{.has_replica = has_replica}));
    co_await until([this, asked_at = uptime()] { return !leave_ || uptime() - asked_at > options().timeouts.silence; });
    if (leave_ && has_diverged) {
      log(Severity::warning, fmt::format("the others came to no cut, so {} leaves with the part of its last steps "
                                         "that gossip had not passed on",
                                         name()));
    }
    if (leave_) router_.coordinator().send(leave_.emplace(Leave{.insists = true}));
    co_await wait_for([this] { return !leave_; }, "the coordinator");
    Purpose handover{.arrival = {.repairs = true, .is_leaving = true}};
    if (!has_left_) co_await or_abort(barrier(handover));
  }
}

awaitable<bool> WorkerRole::finish_exchanges() {
  bool has_diverged = false;
  for (const WorkerTable* table : dense_) {
    const GossipRoute* route = table->gossip_route();
    if (route == nullptr) continue;
    co_await wait_for([route] { return !route->is_exchanging(); }, route->awaited());
    has_diverged |= route->has_diverged();
  }
  co_return has_diverged;
}

void WorkerRole::rest() {
  rested_in_ = view().epoch;
  router_.tell_shards(Rest{rested_in_});
  host_peers_.break_up();
}

void WorkerRole::on_shard_linked(std::uint32_t owner) {
  for (const auto& table : tables_) table->on_shard_linked(owner);
  if (rested_in_ == view().epoch) shards()[owner]->send(Rest{rested_in_});
}

void WorkerRole::on_rejoin() {
  neighbours_.report_again();
  group_.on_rejoin();
  if (leave_) router_.coordinator().send(*leave_);
}

void WorkerRole::start_spare_shard() {
  Options spare = options();
  spare.rank = Options::next_rank;
  spare.coordinator = router_.coordinator().address();
  spare.address = advertising().beside(spare.address);
  spare.timeouts.join = {};  // The job may be ending.
  has_spare_ = true;
  if (spare.start_shard) spare.start_shard(spare);
}

void WorkerRole::on_message(Peer& peer, Control message) {
  if (const auto* greeting = std::get_if<Hello>(&message); greeting != nullptr && greeting->kind == RoleKind::worker) {
    if (greeting->shares_host) return host_peers_.on_hello(peer, *greeting);
    if (neighbours_.is_outdated(greeting->epoch)) throw out_of_turn();
    admit(peer, *greeting, neighbours_.slots());
  } else if (host_peers_.contains(peer)) {
    host_peers_.on_message(peer, message);
  } else if (neighbours_.contains(peer)) {
    neighbours_.on_message(peer, std::move(message));
  } else if (auto* reply = std::get_if<Reply>(&message)) {
    progress_.note_progress();
    router_.on_reply(peer, std::move(*reply));
  } else if (auto* call = std::get_if<Call>(&message); call != nullptr && !call->workers.empty()) {
    const Caller caller(peer, *call);
    on_call(caller, std::move(*call));
  } else if (&peer == router_.coordinator().peer()) {
    if (!router_.coordinator().take(message) && !has_left_) on_coordinator_message(std::move(message));
  } else {
    throw out_of_turn();
  }
}

void WorkerRole::on_call(const Caller& caller, Call call) {
  if (auto* piece = std::get_if<Piece>(&call.request)) {
    progress_.note_progress();
    return group_.on_piece(caller, call.epoch, std::move(*piece));
  }
  const bool is_gone = call.epoch <= view().epoch && !is_live(caller.rank);
  if (is_gone || is_outdated(call, view().epoch)) return caller.reply();
  const auto* restart = std::get_if<Restart>(&call.request);
  if (restart != nullptr && restart->table < tables_.size()) tables_[restart->table]->set_samples(restart->samples);
  service_.serve(caller, call.request);
}

void WorkerRole::on_coordinator_message(Control message) {
  if (auto* next = std::get_if<View>(&message)) {
    if (next->epoch <= view().epoch) return;  // A new coordinator cannot know what has arrived.
    if (next->clocks.size() != tables_.size() + (next->new_table ? 1 : 0)) throw out_of_turn();
    for (const Rank rank : router_.workers()) {
      if (service_.has_pins() && !std::ranges::binary_search(next->members, rank)) service_.unpin(rank);
    }
    group_.on_view(std::move(*next));
    check_time(*router_.coordinator().peer());
    neighbours_.slots().resize(view().workers);
    if (view().task == Task::resume && !view().repairs) calls_cut_ = false;
  } else if (const auto* eviction = std::get_if<Eviction>(&message)) {
    if (eviction->rank.value == options().rank) return drop_out(eviction_error("{}", eviction->cause));
    if (!group_.on_eviction(eviction->rank)) return;
    events().record(EventLog::Eviction{age(), eviction->rank, eviction->cause});
    if (cuts_at_evictions_) call_cut();
    neighbours_.fence(eviction->rank);
    for (const WorkerTable* table : dense_) {
      if (GossipRoute* route = table->gossip_route()) route->on_eviction(eviction->rank);
    }
    host_peers_.drop(eviction->rank);
    service_.unpin(eviction->rank);
  } else if (const auto* departure = std::get_if<Departure>(&message)) {
    group_.on_departure(departure->ranks);
    for (const Rank rank : departure->ranks) service_.unpin(rank);
    if (std::ranges::count(departure->ranks, Rank{options().rank}) == 0) return;
    if (!leave_) return drop_out(running_error("the coordinator was lost as {} joined; join again", name()));
    leave_.reset();
    has_left_ = true;
    router_.coordinator().peer()->expect_end();
  } else if (std::holds_alternative<Stay>(message)) {
    if (leave_ && !leave_->insists) leave_.reset();
  } else if (auto* placement = std::get_if<Placement>(&message)) {
    router_.on_placement(std::move(*placement));
  } else if (std::holds_alternative<SpareWanted>(message)) {
    start_spare_shard();
  } else if (std::holds_alternative<RingLost>(message)) {
    neighbours_.break_ring();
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

void WorkerRole::on_table_message(Peer& peer, const Header& header, Lease lease) {
  const auto table = table_of_lane(header.lane);
  if (&peer == router_.coordinator().peer() || table >= tables_.size()) throw out_of_turn();
  if (host_peers_.contains(peer) && host_reducers_.contains(table))
    return host_reducers_.at(table).on_message(peer, header, std::move(lease));
  tables_[table]->on_message(peer, header, std::move(lease));
}

// A worker cannot tell a peer's death from its own eviction or a cut link, so it never fails the job for one.
void WorkerRole::on_peer_lost(Peer& peer, const Error& error) {
  if (host_peers_.contains(peer)) return host_peers_.drop(Rank{peer.rank()});
  peer.kind() == RoleKind::worker ? neighbours_.report(Rank{peer.rank()}, error) : router_.on_link_lost(peer, error);
}

void WorkerRole::on_tick(Duration elapsed) {
  router_.on_tick(elapsed);
  for (const WorkerTable* table : dense_) {
    if (GossipRoute* route = table->gossip_route()) route->on_tick();
  }
  Activity activity = at_cut_ ? Activity::at_cut : Activity::between_steps;
  for (const auto& table : tables_) activity = std::max(activity, table->activity());
  if (group_.is_in_collective()) activity = std::max(activity, Activity::waiting);
  if (is_blocked_ && activity < Activity::waiting) activity = Activity::blocked;
  // Even at a cut, so that the coordinator knows whose GPU hangs.
  if (std::ranges::any_of(dense_, &WorkerTable::waits_for_gpu)) activity = Activity::computing;
  auto report = progress_.on_tick(elapsed, activity);
  Peer* coordinator = router_.coordinator().peer();
  if (ending() || view().members.empty() || coordinator == nullptr || !coordinator->is_flushed()) return;
  check_time(*coordinator);
  if (!report) return;
  if (!tables_.empty()) {
    report->clock = tables_.front()->clock();
    report->samples = std::max(report->samples, tables_.front()->samples());
  }
  router_.coordinator().send(*report);
}

}  // namespace paceline
