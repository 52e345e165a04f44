#pragma once

#include "runtime/partition/row_store.hpp"
#include "runtime/server/served_table.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// The limit of a RowBudget: the shards' threads on one host, known by their addresses, share 3/4 of its memory.
[[nodiscard]] std::uint64_t share_of_host(std::uint64_t host_bytes, std::span<const std::string> shards,
                                          std::size_t own);

/// A shard's part of a sparse table. One scheduler rules all its rows.
[[nodiscard]] std::unique_ptr<ServedTable> make_shard_rows(Role& role, BackupWriter& backup, std::size_t index,
                                                           const TableSpec& spec, RowBudget& budget);

}  // namespace paceline
