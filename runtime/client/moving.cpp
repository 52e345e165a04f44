// How tables get other owners at a barrier: for a new plan, a new ring, or shards that come and go.
#include "runtime/checkpoint/block_means.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline {

// The first copy of a barrier is kept, since a restore that fails may spoil the table's memory.
awaitable<void> WorkerRole::close_routes(const Purpose& purpose) {
  co_await neighbours_.close();
  for (WorkerTable* table : dense_) {
    const bool on_ring = table->on_ring();
    if (!on_ring && !view().old_partitions && view().replanned != table->index()) continue;
    const auto [entry, is_first] = moving_.try_emplace(table->index());
    const bool is_new = purpose.arrival.new_table && purpose.arrival.new_table->name == table->spec().name;
    if (is_first && (on_ring ? has_ring_weights_ : !late_)) co_await begin_move(*table, entry->second, is_new);
    co_await table->close(entry->second.weights);
  }
  for (WorkerRows* table : sparse_) {
    if (!view().old_partitions || !moving_.try_emplace(table->index()).second || late_) continue;
    co_await table->catch_up();
    moving_[table->index()] = {.is_known = true, .samples = table->samples(), .source = placed(*table)};
    table->close();
  }
  take_up_plans();
  for (const auto& [key, partition] : service_.retired) partition->retire(tables_[key.first]->spec().plan);
}

awaitable<void> WorkerRole::begin_move(WorkerTable& table, Moving& moving, bool is_new) {
  if (!table.on_ring() && table.is_open()) co_await table.fetch();
  moving.weights = co_await table.copy_weights();
  moving.samples = table.samples();
  moving.is_known = true;
  if (is_new || !table.is_open()) co_return;
  PlacedTable& source = moving.source.emplace(placed(table));
  source.members.clear();  // Their residuals stay where they are.
  if (!table.on_ring()) co_return;
  service_.retired[{source.index, false}] = table.dense_partition();
  if (table.backup()) service_.retired[{source.index, true}] = table.backup();
}

// Empty if the loader's weights are all that there is to restore.
std::optional<PlacedTable> WorkerRole::copies_left_of(PlacedTable ring) const {
  const auto members = std::exchange(ring.owners, {});
  const auto is_left = [this](const Identity& one) { return is_live(Rank{one.rank}); };
  ring.has_diverged = gossips(ring.spec.plan.consistency) && view().diverged.contains(ring.index);
  if (ring.has_diverged) {
    std::ranges::copy_if(members, std::back_inserter(ring.owners), is_left);
    return ring;
  }
  if (is_replicated(ring.spec)) {
    ring.owners = {{RoleKind::worker, options().rank}};
    return ring;
  }
  for (std::size_t place = 0; place < members.size(); ++place) {
    const Identity& backup = members[(place + 1) % members.size()];
    if (is_left(members[place])) {
      ring.owners.push_back(members[place]);
    } else if (is_left(backup) && has_ring_backups(ring.spec, members.size())) {
      ring.backups.push_back(backup);
    } else if (state_slots(ring.spec.plan, 1).empty()) {
      return std::nullopt;
    } else {
      throw resumable_error("{} and {} are both gone, and with them a part of the rule's state for table '{}'",
                            members[place].name(), backup.name(), ring.spec.name);
    }
  }
  return ring;
}

awaitable<void> WorkerRole::restore(const DeclaredTable& table, const Moving& moving) {
  const bool was_on_ring = moving.source && moving.source->spec.plan.consistency.on_ring;
  const auto source = was_on_ring ? copies_left_of(*moving.source) : moving.source;
  std::vector target{placed(table)};
  target[0].samples = moving.samples;
  Installer installer(router_, target);
  co_await installer.restart(Installer::Reset::owners);
  const auto add = [&, stores = !std::holds_alternative<Mean>(table.spec().plan.rule)](Block block) {
    auto* dense = std::get_if<DenseBlock>(&block);  // An old mean need not be finite.
    if (dense != nullptr && stores)
      std::ranges::replace_if(dense->values, [](float value) { return !std::isfinite(value); }, 0);
    return installer.add(std::move(block));
  };
  if (source) {
    PinnedTables pinned(router_);
    const bool is_retired = was_on_ring || !view().old_partitions;
    co_await pinned.pin(std::vector(1, *source), is_retired);
    BlockMeans means(source->has_diverged ? source->owners.size() : 1);
    for (auto reply = co_await pinned.next(); reply; reply = co_await pinned.next()) {
      for (Block& block : reply->blocks) {
        if (auto mean = means.add(std::move(block))) co_await add(std::move(*mean));
      }
    }
  } else {
    BlockList list;
    const Layout layout(table.spec(), 1);
    for (const auto& [name, span] : layout.tensor_spans)
      list.add({table.spec().name, name}, {moving.weights->floats() + span.first, span.second}, span.second);
    for (auto block = list(); block; block = list()) co_await add(std::move(*block));
  }
  co_await installer.finish();
}

}  // namespace paceline
