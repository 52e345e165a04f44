#pragma once

#include "runtime/role.hpp"
#include "runtime/shard/holding.hpp"

namespace paceline {

/// A shard's part of a sparse table. One scheduler rules all its rows.
[[nodiscard]] std::unique_ptr<Holding> make_shard_rows(Role& role, std::size_t index, const TableSpec& spec);

}  // namespace paceline
