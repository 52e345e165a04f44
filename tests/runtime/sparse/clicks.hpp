#pragma once

#include <paceline/worker.hpp>

#include "base/scramble.hpp"

/// A stream of keys in which some come often, some seldom and most once.
namespace paceline::test {

inline std::set<RowKey> clicks_at(std::uint64_t clock, std::uint32_t rank) {
  std::set<RowKey> keys;
  for (std::uint64_t at = 0; at < 24; ++at)
    keys.insert(scrambled(clock * 1000 + std::uint64_t{rank} * 100 + at + 1) % (RowKey{20} << (at % 4 * 2)));
  return keys;
}

/// Each key gets 1 in every element.
inline boost::asio::awaitable<void> push_clicks(SparseTable<float> table, std::size_t width, std::uint32_t rank,
                                                int clocks) {
  const std::vector<float> ones(width, 1);
  for (; clocks > 0; --clocks) {
    for (const RowKey key : clicks_at(table.clocks(), rank)) table.inc_rows({&key, 1}, ones);
    co_await table.clock();
  }
}

}  // namespace paceline::test
