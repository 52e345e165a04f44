#pragma once

#include <paceline/snapshot.hpp>

#include "runtime/worker/worker_table.hpp"

/// Moves a table's whole state between the shards and a snapshot, at a cut. Each array passes through the worker's
/// weights, which the caller must fetch again afterwards.
namespace paceline {

awaitable<TableState> fetch_state(WorkerTable& table);

/// Throws Error, naming the tensor, unless `state` can be stored in `table`.
void require_fit(const WorkerTable& table, const TableState& state);
awaitable<void> store_state(WorkerTable& table, const TableState& state);

/// Throws Error unless `values` are `count` finite numbers. `what` names them.
void require_values(std::span<const float> values, std::size_t count, const std::string& what);

}  // namespace paceline
