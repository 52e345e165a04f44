#pragma once

#include <paceline/snapshot.hpp>

#include "runtime/client/worker_rows.hpp"

/// Moves a sparse table between its shards and a snapshot, while no worker pushes.
namespace paceline {

/// Null if there is no snapshot, or it lacks the table.
[[nodiscard]] const SparseState* state_in(const Snapshot* snapshot, const WorkerRows& table);

awaitable<SparseState> fetch_state(WorkerRows& table);
/// Throws Error, naming the table, unless `state` can be stored in it.
awaitable<void> require_fit(WorkerRows& table, const SparseState& state);
awaitable<void> store_state(WorkerRows& table, const SparseState& state);

}  // namespace paceline
