#pragma once

#include <paceline/snapshot.hpp>

#include "runtime/client/worker_table.hpp"

/// Moves a table's state between its owners and a snapshot, at a cut. Each array passes through the worker's weights.
/// For a table on a ring, all members must make the same calls.
namespace paceline {

awaitable<void> fetch_weights(WorkerTable& table);
/// Fetches the weights too. It takes what memory it can use from `spare`.
awaitable<TableState> fetch_state(WorkerTable& table, TableState* spare = nullptr);
/// This worker's own copy, with no state of the rule.
awaitable<TableState> copy_weights(WorkerTable& table, TableState* spare = nullptr);
/// Into this worker's own copy.
awaitable<void> place_weights(WorkerTable& table, const TableState& state);
void drop_rule_state(TableState& state);

/// Throws Error, naming the tensor, unless `state` can be stored in `table`.
void require_fit(const WorkerTable& table, const TableState& state);
/// `state` is null on all workers but the one that loads. All must fetch the weights afterwards.
awaitable<void> store_state(WorkerTable& table, const TableState* state);
/// The same, but it leaves the rule's state as it is.
awaitable<void> store_weights(WorkerTable& table, const TableState* state);
/// The same for a new table, from the tensors as they were declared.
awaitable<void> store_initial(WorkerTable& table, const std::vector<TensorSpec>* tensors);

/// A worker's residual lies with the worker. For a snapshot, a copy of it passes through the shards.
awaitable<void> deposit_residual(WorkerTable& table);
awaitable<void> fetch_residual(WorkerTable& table);

[[nodiscard]] bool has_same_rule(const Plan& one, const Plan& other);
/// Makes the state of a rule fit another plan. Shared momentum becomes each worker's, and theirs its mean.
void carry_over(TableState& state, const Plan& from, const Plan& to);

/// Throws Error unless `values` are `count` finite numbers. `what` names them.
void require_values(std::span<const float> values, std::size_t count, const std::string& what);

}  // namespace paceline
