// A worker's side of a cut, and of mending a ring or a shard. The coordinator's Agenda says which task comes next.

#include <algorithm>

#include <fmt/format.h>

#include "runtime/client/sparse_state.hpp"
#include "runtime/client/table_state.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/partition/worker_codec.hpp"

namespace paceline {

awaitable<void> WorkerRole::take_part(Errand& errand) {
  const auto began = age();
  do {  // Others may come out of a broken ring's step, which they must finish first.
    tell_shards(Rest{view_.epoch});
    neighbours_.halt(false);
    co_await sit(errand);
  } while (view_.mending);
  late_ = false;
  events().record(EventLog::Cut{began, view_.epoch, age() - began});
  for (const auto& table : tables_) {
    if (table->take_news_of_plan() && events().is_open()) record_plan(*table);
  }
}

void WorkerRole::record_plan(const DeclaredTable& table) {
  const Consistency& consistency = table.spec().plan.consistency;
  EventLog::Plan plan{
      .at = age(),
      .table = table.index(),
      .mode = mode_of(consistency),
      .waits = consistency.staleness || consistency.plugin || (consistency.quorum && consistency.quorum->distinct),
      .bound = consistency.plugin ? std::nullopt : consistency.staleness,
      .compression = codec_names()[static_cast<std::size_t>(consistency.compression.codec)],
      .transport = "none",
      .workers = view_.members.size()};
  // A link to another host is the one that counts.
  for (const Peer* peer : data_peers()) {
    const LinkInfo& link = peer->link().info();
    if (plan.is_remote) break;
    plan.transport = to_string(link.transport);
    plan.is_remote = link.transport != Transport::shm && link.local_host != link.remote_host;
  }
  events().record(plan);
}

awaitable<bool> WorkerRole::mend(const WorkerTable& stepping) {
  const auto is_stepping = [&](const auto& table) {
    return table.get() != &stepping && table->activity() != Activity::between_steps;
  };
  if (std::ranges::any_of(tables_, is_stepping)) {
    abort(running_error("the ring lost a worker while several tables were in a step, and cannot be formed again"));
  }
  tell_shards(Rest{view_.epoch});  // A survivor that has finished this step may be waiting there for us.
  Errand errand{.arrival = {.mends = true}, .stepping = &stepping};
  co_await or_abort(sit(errand));
  co_return view_.furthest > standing_.clock;
}

// Every operation is answered before it returns, so once all workers have arrived, the owners of chunks are drained.
// The meeting after each task keeps anyone from pushing while another still reads.
awaitable<void> WorkerRole::sit(Errand& errand) {
  at_cut_ = true;
  progress_.note_progress();
  standing_ = standing();
  co_await meet(errand, true);
  if (!view_.mending) states_ = std::move(view_.states);
  if (view_.new_table) {
    // Ours, as the coordinator fitted it to the network.
    if (view_.new_table->tensors.size() != errand.places.size()) {
      throw running_error("the coordinator announced another table");
    }
    add_table(*view_.new_table, errand);
  }
  while (view_.task != Task::resume) {
    if (view_.task > Task::restore) {
      kept_.clear();
      holds_weights_ = true;
    }
    try {
      co_await perform(errand);
    } catch (const RingBroken&) {  // NOLINT(bugprone-empty-catch): the coordinator knows, and sets the task again.
    }
    co_await meet(errand, false);
  }
  kept_.clear();
  for (WorkerTable* table : dense_) co_await table->show_weights();
  progress_.note_progress();
  at_cut_ = false;
}

awaitable<void> WorkerRole::meet(const Errand& errand, bool first) {
  Arrival arrival = first ? errand.arrival : Arrival{.loads = errand.arrival.loads};
  arrival.epoch = view_.epoch;
  arrival.address = address_;
  if (!kept_.empty() && !(late_ && view_.rebuilding)) arrival.standing = standing_;
  for (const auto& table : tables_)
    arrival.clocks.push_back(first && table.get() == errand.stepping ? table->clock() + 1 : table->clock());
  if (errand.load != nullptr) {
    arrival.loaded_clocks = arrival.clocks;
    for (const WorkerTable* table : dense_) {
      arrival.loaded_clocks[table->index()] = {errand.load->tables.at(table->spec().name).clock};
    }
    for (const WorkerRows* table : sparse_) {
      if (const SparseState* rows = state_in(errand.load, *table))
        arrival.loaded_clocks[table->index()] = {rows->clock};
    }
  }
  awaits_view_ = true;
  coordinator_->send(arrival);
  const auto complaint = [this] {
    if (late_)
      return fmt::format("the job came to no cut within {:g} s, so {} cannot join", seconds(backstop()), name());
    return fmt::format("{} did not end a cut in time; look at that process", coordinator_->name());
  };
  co_await until([this] { return !awaits_view_; }, backstop(), complaint);
  progress_.note_progress();
  for (std::size_t index = 0; index < tables_.size(); ++index) tables_[index]->set_clock(view_.clocks[index]);
}

CopyStatus WorkerRole::standing() const {
  CopyStatus result;
  for (WorkerTable* table : dense_) {
    if (!table->on_ring()) result.samples += table->samples();
    if (!table->on_ring()) continue;
    result.clock = result.clock + table->clock().value;
    result.chunks += table->chunks_done_before_break();
    if (const auto writer = table->writer()) result.writer = writer;
  }
  return result;
}

awaitable<void> WorkerRole::perform(Errand& errand) {
  if (view_.task == Task::dismantle) co_await dismantle();
  co_await take_up_plans();
  if (view_.task == Task::open) co_await open();
  if (view_.task == Task::load) co_await load(errand);
  errand.has_loaded |= view_.task == Task::load && errand.initial == nullptr;
  for (WorkerTable* table : dense_) {
    if (table->codec() == nullptr) continue;
    if (view_.task == Task::deposit) co_await deposit_residual(*table);
    if (view_.task == Task::read && errand.has_loaded) co_await fetch_residual(*table);
  }
  if (view_.task == Task::read) co_await read(errand);
  // One on shards first, since a ring may break.
  for (const bool on_ring : {false, true}) {
    for (WorkerTable* table : dense_) {
      if (table->on_ring() != on_ring || !table->is_open()) continue;
      const bool moves = on_ring || view_.replanned == table->index();
      if (view_.task == Task::keep && moves) kept_[table->index()] = co_await fetch_state(*table);
      if (view_.task == Task::restore && (moves || view_.rebuilding)) co_await restore(*table);
    }
  }
  if (view_.task == Task::keep) standing_.has_rule_state = true;
}

// Where only a shard is new, the others still have the rule's state for their chunks.
awaitable<void> WorkerRole::restore(WorkerTable& table) {
  const TableState* state = loads() ? &kept_.at(table.index()) : nullptr;
  if (table.on_ring() || view_.replanned == table.index()) return store_state(table, state);
  return store_weights(table, state);
}

// A plan is new in a view that dismantles, or else to a late worker. Either way no ring is open.
awaitable<void> WorkerRole::take_up_plans() {
  for (const Replan& replan : view_.replans) {
    const auto found = std::ranges::find(dense_, std::size_t{replan.table}, &WorkerTable::index);
    if (found == dense_.end()) throw running_error("the coordinator announced a plan for no dense table");
    WorkerTable& table = **found;
    if (table.planned_in() == replan.since) continue;
    if (kept_.contains(table.index())) carry_over(kept_[table.index()], table.spec().plan, replan.plan);
    if (replan.plan.consistency.on_ring && table.is_open()) co_await table.close();
    if (replan.plan.consistency.on_ring && address_.empty()) address_ = listen_for_workers(*coordinator_);
    if (table.codec() != nullptr &&
        !has_same_rule(table.spec().plan, replan.plan)) {  // A push now means another thing.
      for (const Chunk& chunk : table.layout().chunks) table.codec()->drop_residual(chunk);
    }
    table.take_plan(replan);
  }
}

awaitable<void> WorkerRole::dismantle() {
  break_ring();
  co_await neighbours_.part();
  for (WorkerTable* table : dense_) {
    if (!table->on_ring() && view_.rebuilding) co_await set_aside(*table);
    if (!table->on_ring()) continue;
    if (holds_weights_ && !kept_.contains(table->index())) kept_[table->index()] = co_await copy_weights(*table);
    co_await table->close();
  }
  ring_broken_ = false;
}

// What the remaining shards have is newer than our copy, which stands in for the rest.
awaitable<void> WorkerRole::set_aside(WorkerTable& table) {
  if (!late_ && !kept_.contains(table.index())) {
    if (table.is_open()) co_await fetch_weights(table);
    kept_[table.index()] = co_await copy_weights(table);
  }
  if (table.is_open()) co_await table.close();
  if (!kept_.contains(table.index())) co_return;
  drop_rule_state(kept_[table.index()]);
  co_await place_weights(table, kept_[table.index()]);
}

awaitable<void> WorkerRole::open() {
  co_await reach_shards();
  for (WorkerRows* table : sparse_) table->open();
  // Those on shards first, since a ring may break.
  for (const bool on_ring : {false, true}) {
    for (WorkerTable* table : dense_) {
      if (table->on_ring() == on_ring && !table->is_open()) co_await table->open();
    }
  }
}

awaitable<void> WorkerRole::load(const Errand& errand) {
  if (errand.initial != nullptr) {
    co_await store_initial(*dense_.back(), loads() ? errand.initial : nullptr);
    co_return;
  }
  for (WorkerRows* table : sparse_) {
    if (const SparseState* rows = state_in(loads() ? errand.load : nullptr, *table))
      co_await store_state(*table, *rows);
  }
  for (WorkerTable* table : dense_) {
    const TableState* state = loads() && errand.load != nullptr ? &errand.load->tables.at(table->spec().name) : nullptr;
    co_await store_state(*table, state);
  }
}

awaitable<void> WorkerRole::read(Errand& errand) {
  for (WorkerRows* table : sparse_) {
    if (errand.arrival.copies_out) errand.result.sparse_tables[table->spec().name] = co_await fetch_state(*table);
    if (!errand.arrival.copies_out) co_await table->catch_up();
  }
  for (WorkerTable* table : dense_) {
    // A ring moves nothing unless all its members take part.
    if (errand.arrival.copies_out || (view_.copies_out && table->on_ring())) {
      TableState spare;
      if (errand.spare != nullptr) spare = std::move(errand.spare->tables[table->spec().name]);
      errand.result.tables[table->spec().name] = co_await fetch_state(*table, &spare);
    } else {
      co_await fetch_weights(*table);
    }
  }
}

}  // namespace paceline
