#pragma once

#include <cstdint>
#include <cstdlib>
#include <sstream>

#include <gtest/gtest.h>

namespace paceline::test {

/// Runs the first `count` seeds, or those that PACELINE_SEEDS="FIRST COUNT" picks, until one fails. Returns the count.
std::uint64_t for_each_seed(std::uint64_t count, const auto& run) {
  std::uint64_t first = 0;
  if (const char* seeds = std::getenv("PACELINE_SEEDS")) std::istringstream(seeds) >> first >> count;
  for (auto seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "PACELINE_SEEDS='" << seed << " 1'");
    run(seed);
  }
  return count;
}

}  // namespace paceline::test
