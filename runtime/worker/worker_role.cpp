#include "runtime/worker/worker_role.hpp"

#include <algorithm>
#include <map>

#include <fmt/format.h>

#include "runtime/worker/table_state.hpp"

namespace paceline {
namespace {

constexpr std::size_t max_state_bytes = std::size_t{1} << 20;

std::vector<std::uint32_t> places_in(const TableSpec& spec, const std::vector<TensorSpec>& tensors) {
  std::vector<std::uint32_t> places;
  for (const auto& tensor : tensors) {
    const TensorShape wanted{.name = tensor.name, .depth = tensor.depth};
    const auto found = std::ranges::lower_bound(spec.tensors, wanted, pushed_before);
    if (!tensor.initial.empty())
      require_values(tensor.initial, found->count(), fmt::format("tensor '{}'", tensor.name));
    places.push_back(static_cast<std::uint32_t>(found - spec.tensors.begin()));
  }
  return places;
}

}  // namespace

WorkerRole::WorkerRole(Environment environment, const Options& options)
    : Role(std::move(environment), options, {RoleKind::worker, options.rank}) {}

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
  co_await until([this] { return !awaits_view_; }, timeouts.join + timeouts.silence,
                 [this] {
                   return fmt::format("{} did not start the job in time; see that every worker and shard runs",
                                      coordinator_->name());
                 });
  workers_ = view_.workers;
  neighbours_.seats().resize(workers_);
  for (std::uint32_t rank = 0; rank < view_.shards.size(); ++rank) {
    const Identity identity{RoleKind::shard, rank, view_.shard_threads};
    Peer* shard = co_await reach(identity, view_.shards[rank], options().transport, timeouts.silence);
    shard->send(hello());
    shards_.push_back(shard);
  }
  log_transports({shards_.begin(), shards_.end()});
  if (options().rank == 0) co_await time_a_link();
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
  return static_cast<std::uint32_t>(std::ranges::find(members(), Rank{options().rank}) - members().begin());
}

// The higher rank dials.
awaitable<Peer*> WorkerRole::link_to(Rank rank) {
  const Identity identity{RoleKind::worker, rank.value};
  Peer*& seat = neighbours_.seats()[rank.value];
  if (seat == nullptr && rank.value < options().rank) {
    seat = co_await reach(identity, addresses_.at(rank.value), options().transport, options().timeouts.silence);
    seat->send(hello());
    log_transports({seat});
  }
  co_await until(
      [&] { return seat != nullptr; }, backstop(),
      [&] { return fmt::format("{} did not connect to {}; look at that process", identity.name(), name()); });
  co_return seat;
}

std::vector<const Peer*> WorkerRole::data_peers() const {
  std::vector<const Peer*> peers(shards_.begin(), shards_.end());
  std::ranges::copy_if(neighbours_.seats(), std::back_inserter(peers), std::identity());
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

void WorkerRole::require_usable() const {
  if (const auto& error = failure()) throw Error(*error);
  if (ending()) throw input_error("{} has left its job", name());
  if (at_cut_) throw input_error("{} is at a cut; wait for that call to return", name());
}

void WorkerRole::require_between_steps() const {
  require_usable();
  for (const auto& table : tables_) table->require_idle();
}

Arrival WorkerRole::arrival() const {
  Arrival result{.generation = generation()};
  for (const auto& table : tables_) result.clocks.push_back(table->clock());
  return result;
}

awaitable<Table> WorkerRole::declare(std::string name, std::vector<TensorSpec> tensors, Plan plan) {
  require_between_steps();
  if (tables_.size() == max_tables) throw input_error("a job has at most {} tables", max_tables);
  if (std::ranges::any_of(tables_, [&](const auto& table) { return table->spec().name == name; })) {
    throw input_error("there is already a table called '{}'", name);
  }
  TableSpec spec{.name = name, .plan = plan, .chunk_bytes = options().chunk_bytes, .window = options().window};
  for (const auto& tensor : tensors) spec.tensors.push_back({tensor.name, tensor.shape, tensor.depth});
  std::ranges::sort(spec.tensors, pushed_before);
  validate(spec);
  if (!plan.consistency.on_ring && shards_.empty()) {
    throw input_error("table '{}' needs a shard, and the job has none; give it one, or use allreduce()", name);
  }

  Errand errand{.arrival = arrival(), .places = places_in(spec, tensors), .initial = &tensors};
  errand.arrival.new_table = spec;
  if (plan.consistency.on_ring) {
    if (address_.empty()) address_ = listen_for_workers(*coordinator_);
    errand.arrival.state = address_;
  } else {
    errand.arrival.link_speed = link_speed_;
  }
  co_await or_abort(take_part(errand));
  co_return Table({shared_from_this(), tables_.back().get()});
}

awaitable<Snapshot> WorkerRole::cut(std::string state, bool copy_out, const Snapshot* load) {
  require_between_steps();
  if (state.size() > max_state_bytes) throw input_error("a worker's state at a cut is at most 1 MiB");
  Errand errand{.arrival = arrival(), .load = load};
  errand.arrival.state = std::move(state);
  errand.arrival.copies_out = copy_out;
  for (std::size_t index = 0; load != nullptr && index < tables_.size(); ++index) {
    const auto found = load->tables.find(tables_[index]->spec().name);
    if (found == load->tables.end()) throw input_error("the snapshot has no table '{}'", tables_[index]->spec().name);
    require_fit(*tables_[index], found->second);
    errand.arrival.clocks[index] = Clock{found->second.clock};
    errand.arrival.loads = true;
  }
  co_await or_abort(take_part(errand));
  co_return std::move(errand.result);
}

// Every operation is answered before it returns, so once all workers have arrived, the owners of chunks are drained.
// The last meeting keeps anyone from pushing while another still reads.
awaitable<void> WorkerRole::take_part(Errand& errand) {
  at_cut_ = true;
  const auto began = age();
  for (Peer* shard : shards_) shard->send(Rest{generation()});
  neighbours_.halt(false);
  co_await meet(errand.arrival);
  const auto waited = age() - began;
  errand.result.workers = std::move(view_.states);
  const bool anyone_copies = view_.copies_out;

  // A new table is loaded by the lowest rank.
  if (const auto loader = view_.new_table ? view_.members.front() : view_.loader) {
    loads_ = loader->value == options().rank;
    auto loading = errand.initial != nullptr ? open_table(errand) : store(errand);
    co_await std::move(loading);
    co_await meet(arrival());
  }
  for (const auto& table : tables_) {
    // A ring moves nothing unless all its members take part.
    if (errand.arrival.copies_out || (anyone_copies && table->on_ring())) {
      errand.result.tables[table->spec().name] = co_await fetch_state(*table);
    } else {
      co_await fetch_weights(*table);
    }
  }
  co_await meet(arrival());
  events().record(EventLog::Cut{began, generation(), waited});
  at_cut_ = false;
}

awaitable<void> WorkerRole::open_table(Errand& errand) {
  addresses_ = errand.result.workers;
  auto spec = view_.new_table.value_or(TableSpec{});  // Ours, as the coordinator fitted it to the network.
  if (spec.tensors.size() != errand.places.size()) throw running_error("the coordinator announced another table");
  WorkerTable& table = *tables_.emplace_back(std::make_unique<WorkerTable>(*this, tables_.size(), spec, errand.places));
  co_await table.route().open();
  if (!loads_ && !table.on_ring()) co_return;
  for (std::size_t tensor = 0; loads_ && tensor < errand.initial->size(); ++tensor) {
    std::ranges::copy((*errand.initial)[tensor].initial, table.weights(table.place_of(tensor)).begin());
  }
  table.begin(Operation::store);
  co_await table.finish();
}

awaitable<void> WorkerRole::store(const Errand& errand) {
  for (const auto& table : tables_) {
    const TableState* state = loads_ && errand.load != nullptr ? &errand.load->tables.at(table->spec().name) : nullptr;
    co_await store_state(*table, state);
  }
}

awaitable<void> WorkerRole::meet(Arrival arrival) {
  awaits_view_ = true;
  coordinator_->send(arrival);
  co_await until(
      [this] { return !awaits_view_; }, backstop(),
      [this] { return fmt::format("{} did not end a cut in time; look at that process", coordinator_->name()); });
  for (std::size_t index = 0; index < tables_.size(); ++index) tables_[index]->set_clock(view_.clocks[index]);
}

awaitable<void> WorkerRole::leave() {
  require_between_steps();
  for (Peer* shard : shards_) shard->send(Farewell{});
  neighbours_.halt(true);
  coordinator_->send(Farewell{});
  co_await finish();
}

void WorkerRole::on_message(Peer& peer, Control message) {
  if (const auto* greeting = std::get_if<Hello>(&message); greeting != nullptr && greeting->kind == RoleKind::worker) {
    admit(peer, *greeting, neighbours_.seats());
    return;
  }
  if (neighbours_.contains(peer)) return neighbours_.on_message(peer, std::move(message));
  auto* view = std::get_if<View>(&message);
  if (view == nullptr || &peer != coordinator_ || !awaits_view_ || view->clocks.size() < tables_.size()) {
    throw out_of_turn();
  }
  view_ = std::move(*view);
  awaits_view_ = false;
}

void WorkerRole::on_table_message(Peer& peer, const Header& header, Lease lease) {
  if (header.lane == probe_lane) return probe_.on_answer(*this);
  const auto table = table_of_lane(header.lane);
  if (&peer == coordinator_ || table >= tables_.size()) throw out_of_turn();
  tables_[table]->route().on_message(peer, header, std::move(lease));
}

}  // namespace paceline
