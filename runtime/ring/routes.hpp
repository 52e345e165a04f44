#pragma once

#include "runtime/worker/route.hpp"

/// The two ways in which workers carry out a table's rounds among themselves.
namespace paceline {

/// Sends the least: each chunk is summed on its way round to its owner, and the result goes round again.
[[nodiscard]] std::unique_ptr<Route> make_ring_route(WorkerTable& table);

/// Waits the least, for a table of one small chunk: pairs swap their sums, log2 P times, and all run the rule.
[[nodiscard]] std::unique_ptr<Route> make_butterfly_route(WorkerTable& table);
[[nodiscard]] bool suits_butterfly(const TableSpec& spec);

}  // namespace paceline
