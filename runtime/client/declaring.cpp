// How a worker gets its tables: at a cut with all the others, or alone if it is late.

#include <algorithm>

#include "runtime/client/gpu_copy.hpp"
#include "runtime/client/worker_role.hpp"
#include "runtime/client/worker_rows.hpp"

namespace paceline {
namespace {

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

TableSpec WorkerRole::new_spec(const std::string& name, const Plan& plan) const {
  require_between_steps();
  if (tables_.size() == max_tables) throw input_error("a job has at most {} tables", max_tables);
  if (std::ranges::any_of(tables_, [&](const auto& table) { return table->spec().name == name; })) {
    throw input_error("there is already a table called '{}'", name);
  }
  return {.name = name, .plan = plan, .chunk_bytes = options().chunk_bytes, .window = options().window};
}

awaitable<Table> WorkerRole::declare(std::string name, std::vector<TensorSpec> tensors, Plan plan,
                                     std::optional<Gpu> gpu) {
  GpuAccess access;
  if (gpu) access = co_await open_gpu(*gpu);
  TableSpec spec = new_spec(name, plan);
  for (const auto& tensor : tensors) {
    spec.tensors.push_back({tensor.name, tensor.shape, tensor.depth, tensor.is_exact, tensor.halves, tensor.strides});
  }
  std::ranges::sort(spec.tensors, pushed_before);
  validate(spec);
  require_route(name, plan);
  SavedState initial = saved_state_of({.tables = {{name, {}}}});
  initial.blocks = [&] {
    BlockList list;
    for (const auto& tensor : tensors) {
      if (tensor.initial.empty() && std::holds_alternative<Mean>(plan.rule)) continue;  // Owners start with zeros.
      list.add({name, tensor.name}, tensor.initial, TensorShape{.shape = tensor.shape}.count());
    }
    return list;
  };
  Purpose purpose{.load = &initial, .places = places_in(spec, tensors), .gpu = access};
  for (std::size_t at = 0; at < tensors.size(); ++at) {
    if (tensors[at].is_read_on_host) purpose.gpu.read_on_host.insert(purpose.places[at]);
  }
  if (plan.consistency.on_ring && address_.empty()) address_ = router_.coordinator().listen_for_peers();
  if (!plan.consistency.on_ring) purpose.arrival.link_speed = link_speed_;
  co_await register_table(spec, purpose);
  co_return Table({shared_from_this(), dense_.back()});
}

awaitable<std::shared_ptr<WorkerRows>> WorkerRole::declare_sparse(std::string name, RowSpec rows, bool holds_integers,
                                                                  Plan plan) {
  TableSpec spec = new_spec(name, plan);
  spec.rows = {rows.width,       holds_integers,    rows.initial,      rows.shard_bytes,
               rows.admit_after, rows.expire_after, rows.counter_bytes};
  validate(spec);
  require_route(name, plan);
  Purpose purpose{.cache_bytes = rows.cache_bytes};
  co_await register_table(spec, purpose);
  co_return std::shared_ptr<WorkerRows>(shared_from_this(), sparse_.back());
}

void WorkerRole::add_table(const TableSpec& spec, const Purpose& declaration) {
  if (spec.rows) {
    auto table = std::make_unique<WorkerRows>(*this, tables_.size(), spec, declaration.cache_bytes);
    sparse_.push_back(table.get());
    tables_.push_back(std::move(table));
  } else {
    auto table = std::make_unique<WorkerTable>(*this, tables_.size(), spec, declaration.places, declaration.gpu);
    dense_.push_back(table.get());
    host_reducers_.try_emplace(table->index(), *table, host_peers_, router_);
    tables_.push_back(std::move(table));
  }
}

// With the last of the job's tables, a late worker waits for the others' next cut, and enters there.
awaitable<void> WorkerRole::register_table(TableSpec spec, Purpose& declaration) {
  declaration.arrival.new_table = spec;
  if (!late_) co_return co_await or_abort(take_part(declaration));
  const auto tables = welcome_.value_or(Welcome{}).tables;
  const TableSpec& theirs = tables.at(tables_.size());
  spec.chunk_bytes = theirs.chunk_bytes;
  spec.window = theirs.window;
  require_same(theirs, Rank{0}, spec, Rank{options().rank});
  add_table(spec, declaration);
  if (!spec.rows) co_await or_abort(dense_.back()->allocate());
  Purpose entry;
  if (tables_.size() == tables.size()) co_await or_abort(take_part(entry));
}

}  // namespace paceline
