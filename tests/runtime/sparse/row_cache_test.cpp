#include "runtime/client/row_cache.hpp"

#include <numeric>

#include <gtest/gtest.h>

namespace paceline::test {
namespace {

// It has room for about 1,000 rows, and each holds its key.
class RowCaches : public testing::Test {
 protected:
  // Reads 100 rows as a worker does, and returns how many the cache had.
  std::size_t hits(RowKey first) {
    std::vector<RowKey> keys(100);
    std::iota(keys.begin(), keys.end(), first);
    std::vector<std::size_t> missing(keys.size());
    std::iota(missing.begin(), missing.end(), 0);
    cache.take(keys, missing, clock, 2, [&](std::size_t at, const float* row, std::uint64_t /*lag*/) {
      EXPECT_EQ(*row, static_cast<float>(keys[at]));
    });
    std::vector<float> rows(missing.size());
    for (std::size_t at = 0; at < rows.size(); ++at) rows[at] = static_cast<float>(keys[missing[at]]);
    cache.put(keys, missing, reinterpret_cast<const std::byte*>(rows.data()), clock);
    return keys.size() - missing.size();
  }

  RowCache cache{1, 60'000};
  Clock clock;
};

TEST_F(RowCaches, RowsThatAreReadTwiceAreTakenAtOnceThoughItIsFull) {
  std::size_t second_reads = 0;
  for (RowKey first = 0; first < 10'000; first += 100, clock = clock + 1) {
    ASSERT_EQ(hits(first), 0U);
    second_reads += hits(first);
  }
  EXPECT_GT(second_reads, 9000U);  // Once in a turn, the hand comes round to rows of the same batch.
}

TEST_F(RowCaches, WhileFewAreReadTwiceItTakesARowAtItsSecondFetch) {
  for (RowKey first = 0; first < 10'500; first += 100) ASSERT_EQ(hits(first), 0U);
  EXPECT_EQ(hits(20'000), 0U);
  EXPECT_LT(hits(20'000), 15U);
  EXPECT_EQ(hits(20'000), 100U);
}

TEST_F(RowCaches, ItTakesEveryRowAgainOnceManyAreReadTwice) {
  for (RowKey first = 0; first < 100'000; first += 100) hits(first);
  for (RowKey first = 200'000; first < 201'000; first += 100) {
    hits(first);
    hits(first);
  }
  hits(300'000);
  EXPECT_EQ(hits(300'000), 100U);
}

}  // namespace
}  // namespace paceline::test
