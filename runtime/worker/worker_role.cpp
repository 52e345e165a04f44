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

WorkerRole::WorkerRole(Environment environment, Options options)
    : Role(std::move(environment), std::move(options), RoleKind::worker) {}

awaitable<Worker> WorkerRole::join(Environment environment, Options options) {
  const auto role = std::make_shared<WorkerRole>(std::move(environment), std::move(options));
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
  for (std::uint32_t rank = 0; rank < view_.shards.size(); ++rank) {
    const Identity identity{RoleKind::shard, rank};
    Peer* shard = co_await reach(identity, view_.shards[rank], options().transport, timeouts.silence);
    shard->send(hello());
    shards_.push_back(shard);
  }
  log_transports();
}

void WorkerRole::log_transports() const {
  std::map<std::string, std::vector<std::uint32_t>> routes;
  for (const Peer* shard : shards_) {
    const LinkInfo& info = shard->link().info();
    routes[fmt::format("{}: {}", to_string(info.transport), info.reason)].push_back(shard->rank());
  }
  for (const auto& [route, ranks] : routes) {
    log(Severity::info, fmt::format("{} reaches shard{} {} over {}", name(), ranks.size() > 1 ? "s" : "",
                                    fmt::join(ranks, ", "), route));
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
  const auto places = places_in(spec, tensors);

  Errand errand{.arrival = arrival()};
  errand.arrival.new_table = spec;
  errand.on_arrival = [&] { tables_.push_back(std::make_unique<WorkerTable>(*this, tables_.size(), spec, places)); };
  errand.on_load = [&] { return store_initial(tensors); };
  co_await or_abort(take_part(errand));
  co_return Table({shared_from_this(), tables_.back().get()});
}

awaitable<void> WorkerRole::store_initial(const std::vector<TensorSpec>& tensors) {
  WorkerTable& table = *tables_.back();
  for (std::size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    std::ranges::copy(tensors[tensor].initial, table.weights(table.place_of(tensor)).begin());
  }
  table.begin(Operation::store);
  co_await table.finish();
}

awaitable<Snapshot> WorkerRole::cut(std::string state, bool copy_out, const Snapshot* load) {
  require_between_steps();
  if (state.size() > max_state_bytes) throw input_error("a worker's state at a cut is at most 1 MiB");
  Errand errand{.arrival = arrival(), .copy_out = copy_out};
  errand.arrival.state = std::move(state);
  for (std::size_t index = 0; load != nullptr && index < tables_.size(); ++index) {
    const auto found = load->tables.find(tables_[index]->spec().name);
    if (found == load->tables.end()) throw input_error("the snapshot has no table '{}'", tables_[index]->spec().name);
    require_fit(*tables_[index], found->second);
    errand.arrival.clocks[index] = Clock{found->second.clock};
    errand.arrival.loads = true;
    errand.on_load = [this, load] { return store_all(*load); };
  }
  co_await or_abort(take_part(errand));
  co_return std::move(errand.result);
}

awaitable<void> WorkerRole::store_all(const Snapshot& snapshot) {
  for (const auto& table : tables_) co_await store_state(*table, snapshot.tables.at(table->spec().name));
}

// Every operation is answered before it returns, so once all workers have arrived, the shards are drained. The last
// meeting keeps anyone from pushing while another still reads.
awaitable<void> WorkerRole::take_part(Errand& errand) {
  at_cut_ = true;
  const auto began = age();
  for (Peer* shard : shards_) shard->send(Rest{generation()});
  co_await meet(errand.arrival);
  const auto waited = age() - began;
  errand.result.workers = std::move(view_.states);
  if (errand.on_arrival) errand.on_arrival();

  // A new table is loaded by the lowest rank.
  if (const auto loader = view_.new_table ? view_.members.front() : view_.loader) {
    if (loader->value == options().rank && errand.on_load) co_await errand.on_load();
    co_await meet(arrival());
  }
  for (const auto& table : tables_) {
    table->set_samples(0);  // The shards' count stands, even if a load has lowered it.
    if (errand.copy_out) errand.result.tables[table->spec().name] = co_await fetch_state(*table);
    table->begin(Operation::fetch);
    co_await table->finish();
  }
  co_await meet(arrival());
  events().record(EventLog::Cut{began, generation(), waited});
  at_cut_ = false;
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
  coordinator_->send(Farewell{});
  co_await finish();
}

void WorkerRole::on_message(Peer& peer, Control message) {
  auto* view = std::get_if<View>(&message);
  if (view == nullptr || &peer != coordinator_ || !awaits_view_ || view->clocks.size() < tables_.size()) {
    throw out_of_turn();
  }
  view_ = std::move(*view);
  awaits_view_ = false;
}

void WorkerRole::on_table_message(Peer& peer, const Header& header, Lease lease) {
  const auto table = table_of_lane(header.lane);
  if (&peer == coordinator_ || table >= tables_.size()) throw out_of_turn();
  tables_[table]->on_reply(peer.rank(), header.as<ChunkReply>(), lease.bytes().size());
}

}  // namespace paceline
