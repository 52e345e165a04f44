// A worker's side of a barrier: a cut, or the repair of a ring. JobState says which task comes next.

#include <algorithm>
#include <cmath>

#include "runtime/client/gossip_route.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline {

awaitable<void> WorkerRole::take_part(Purpose& purpose) {
  const auto began = age();
  do {  // Others may come out of a broken ring's step, which they must finish first.
    neighbours_.halt(false);
    co_await barrier(purpose);
  } while (view().repairs);
  late_ = false;
  events().record(EventLog::Cut{began, view().epoch, age() - began});
  for (const auto& table : tables_) {
    if (table->take_news_of_plan() && events().is_open()) record_plan(*table);
  }
}

void WorkerRole::record_plan(const DeclaredTable& table) {
  const Consistency& consistency = table.spec().plan.consistency;
  EventLog::Plan plan{.at = age(),
                      .table = table.index(),
                      .mode = mode_of(consistency),
                      .waits = (consistency.staleness && !gossips(consistency)) || consistency.plugin ||
                               (consistency.quorum && consistency.quorum->distinct),
                      .bound = consistency.plugin ? std::nullopt : consistency.staleness,
                      .compression = codec_names()[static_cast<std::size_t>(consistency.compression.codec)],
                      .transport = "none",
                      .workers = view().members.size()};
  // A link to another host is the one that counts.
  for (const Peer* peer : data_peers()) {
    const LinkInfo& link = peer->link().info();
    if (plan.is_remote) break;
    plan.transport = to_string(link.transport);
    plan.is_remote = link.is_remote;
  }
  events().record(plan);
}

awaitable<bool> WorkerRole::repair_ring(const WorkerTable& stepping) {
  const auto is_stepping = [&](const auto& table) { return table.get() != &stepping && table->is_busy(); };
  if (std::ranges::any_of(tables_, is_stepping)) {
    abort(running_error("the ring lost a worker while several tables were in a step, and cannot be formed again"));
  }
  Purpose purpose{.arrival = {.repairs = true}, .stepping = &stepping};
  co_await or_abort(barrier(purpose));
  co_return view().furthest > copy_.clock;
}

// Every operation is answered before it returns, so once all workers have arrived, the owners of chunks are drained.
// They arrive again after each task, which keeps anyone from pushing while another still reads.
awaitable<void> WorkerRole::barrier(Purpose& purpose) {
  at_cut_ = true;
  progress_.note_progress();
  for (WorkerRows* table : sparse_) co_await table->finish_prefetches();
  rest();  // Others may be waiting there for us.
  co_await finish_exchanges();
  copy_ = {};
  for (const WorkerTable* table : dense_) table->add_to(copy_);
  co_await arrive(purpose.arrival, purpose, true);
  for (WorkerTable* table : dense_) {
    const auto diverged = view().diverged.find(static_cast<std::uint32_t>(table->index()));
    if (table->gossip_route() == nullptr || diverged == view().diverged.end()) continue;
    table->set_samples(table->samples() - table->gossip_route()->counted_samples() + diverged->second);
  }
  if (!view().repairs) (states_ = view().states).resize(view().workers);
  if (const auto& table = view().new_table) {  // Ours, as the coordinator fitted it to the network.
    if (table->tensors.size() != purpose.places.size()) throw running_error("the coordinator announced another table");
    add_table(*table, purpose);
  }
  for (Task task = view().task;; task = view().task) {
    if (task > Task::restore) {
      moving_.clear();
      service_.retired.clear();
      has_ring_weights_ = true;
    }
    if (task == Task::resume) break;
    Arrival arrival;
    try {
      if (task == Task::close) co_await close_routes(purpose);
      if (task == Task::open) co_await open_routes();
      if (task == Task::restore || task == Task::load) co_await fill_tables(purpose);
      if (task == Task::read) co_await read(purpose);
    } catch (const PeerLost&) {
      arrival.retries = true;
    }
    co_await arrive(arrival, purpose, false);
  }
  host_peers_.begin_epoch();
  for (auto& [table, reducer] : host_reducers_) reducer.begin_epoch();
  for (WorkerTable* table : dense_) co_await table->show_weights();
  progress_.note_progress();
  at_cut_ = false;
}

awaitable<void> WorkerRole::arrive(Arrival arrival, const Purpose& purpose, bool is_first) {
  arrival.epoch = view().epoch;
  arrival.address = address_;
  arrival.host_slot = host_peers_.slot();
  arrival.wants_states = options().gathers_states;
  arrival.loads = purpose.load != nullptr;
  if (std::ranges::all_of(moving_, [](const auto& entry) { return entry.second.is_known; })) arrival.copy = copy_;
  for (const auto& table : tables_)
    arrival.clocks.push_back(table->clock() + (is_first && table.get() == purpose.stepping ? 1 : 0));
  for (const WorkerTable* table : dense_) {
    if (const GossipRoute* route = table->gossip_route(); route != nullptr && is_first)
      arrival.gossip_samples[static_cast<std::uint32_t>(table->index())] = route->samples_to_report();
  }
  if (purpose.load != nullptr) {
    arrival.loaded_clocks = arrival.clocks;
    for (const auto& table : as_saved(placed({}), *purpose.load->outline))
      arrival.loaded_clocks[table.index] = table.clock;
  }
  const auto complaint = [this] {
    if (late_)
      return fmt::format("the job came to no cut within {:g} s, so {} cannot join", seconds(backstop()), name());
    return fmt::format("{} did not end a cut in time; look at that process", router_.coordinator().name());
  };
  co_await group_.barrier(arrival, backstop(), complaint);
  progress_.note_progress();
  for (std::size_t index = 0; index < tables_.size(); ++index) tables_[index]->set_clock(view().clocks[index]);
}

// A plan is new in a view that closes, or else to a late worker. Either way the table is not open.
void WorkerRole::take_up_plans() {
  for (const Replan& replan : view().replans) {
    const auto table = std::ranges::find(dense_, std::size_t{replan.table}, &WorkerTable::index);
    if (table == dense_.end()) throw running_error("the coordinator announced a plan for no dense table");
    if (replan.plan.consistency.on_ring && address_.empty()) address_ = router_.coordinator().listen_for_peers();
    (*table)->take_plan(replan);
  }
}

awaitable<void> WorkerRole::open_routes() {
  take_up_plans();
  co_await host_peers_.connect();
  co_await router_.reach_shards(view().partitions);
  for (WorkerRows* table : sparse_) table->open();
  for (const bool on_ring : {false, true}) {  // Those on shards first, since a ring may break.
    for (WorkerTable* table : dense_) {
      if (table->on_ring() == on_ring && !table->is_open()) co_await table->open();
    }
    if (!on_ring) co_await flush_shards();
  }
}

// The loader gives each owner its blocks. A ring's owners then send their weights round, once the loader takes part.
awaitable<void> WorkerRole::fill_tables(const Purpose& purpose) {
  const bool restores = view().task == Task::restore;
  const bool is_loader = view().loader == Rank{options().rank};
  bool is_done = true;
  try {
    for (const auto& [index, moving] : moving_) {
      if (is_loader && restores) co_await restore(*tables_[index], moving);
    }
    if (is_loader && !restores && purpose.load != nullptr) co_await install(router_, placed({}), *purpose.load);
  } catch (const PeerLost&) {
    is_done = false;
  }
  for (WorkerTable* table : dense_) {
    if (table->on_ring() && !table->gossips() && (restores || !purpose.arrival.new_table || table == dense_.back()))
      co_await table->fetch();
  }
  if (!is_done) throw PeerLost("an owner is lost");
}

awaitable<void> WorkerRole::read(Purpose& purpose) {
  for (WorkerRows* table : sparse_) co_await table->catch_up();
  for (WorkerTable* table : dense_) {
    if (!table->on_ring() || table->gossips()) co_await table->fetch();
  }
  if (purpose.pins) purpose.pinned = co_await pin(*purpose.pins);
  if (purpose.snapshot) purpose.snapshot = co_await purpose.pinned->snapshot(std::move(*purpose.snapshot));
}

}  // namespace paceline
