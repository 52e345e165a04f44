// What prefetching saves. bound_test.cpp checks that it changes no guarantee.

#include <numeric>

#include <gmock/gmock.h>

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"

namespace paceline::test {
namespace {

// Half of each batch is in the next one too.
std::vector<RowKey> overlapping_batch(std::uint64_t clock) {
  std::vector<RowKey> keys(60);
  std::iota(keys.begin(), keys.end(), clock * 30);
  return keys;
}

Snapshot trained_with_prefetch(Consistency consistency, std::uint32_t workers, bool prefetches) {
  Snapshot end;
  const auto errors = Simulation(1).run(job_of(workers, 2), [&](Worker& worker) -> awaitable<void> {
    const RowSpec spec{.width = 100, .initial = {.spread = 1}, .cache_bytes = 0};
    const auto table = co_await worker.sparse("t", spec, Adam{.lr = 0.1F}, consistency);
    for (std::uint64_t clock = 0; clock < 12; ++clock) {
      const auto keys = overlapping_batch(clock);
      std::vector<float> rows(keys.size() * spec.width);
      if (prefetches) table.prefetch(overlapping_batch(clock + 1));
      co_await table.read_rows(keys, rows);
      for (std::size_t at = 0; at < rows.size(); ++at) rows[at] = toy_gradient(rows[at], worker.rank(), clock, at);
      table.inc_rows(keys, rows);
      const ClockResult result = co_await table.clock();
      EXPECT_EQ(result.rows_prefetched, prefetches && clock > 0 ? keys.size() : 0) << clock;
      EXPECT_EQ(result.rows_prefetched + result.rows_fetched, keys.size());
    }
    end = co_await worker.snapshot();
  });
  EXPECT_THAT(errors, testing::IsEmpty());
  return end;
}

TEST(Prefetch, ServesEveryRowAndChangesNoBit) {
  for (const auto& [consistency, workers] : {std::pair(bsp(), 3U), std::pair(ssp(2), 1U), std::pair(asp(), 1U)}) {
    EXPECT_TRUE(trained_with_prefetch(consistency, workers, true).sparse_tables ==
                trained_with_prefetch(consistency, workers, false).sparse_tables);
  }
}

// A request to a frozen shard would take virtual time to be answered.
TEST(Prefetch, RowsTravelWhileTheWorkerComputesOrWithTheAnswerToItsPush) {
  for (const Consistency& consistency : {bsp(), ssp(1), asp()}) {
    Simulation world(0);
    const auto errors = world.run(job_of(1), [&](Worker& worker) -> awaitable<void> {
      const auto table = co_await worker.sparse("t", RowSpec{.width = 500, .cache_bytes = 0}, Add{}, consistency);
      const auto keys = overlapping_batch(0);
      std::vector<float> rows(keys.size() * 500);
      const auto before = world.bytes_carried;
      table.prefetch(keys);
      co_await world.sleep(500ms);
      EXPECT_EQ(world.bytes_carried - before > std::span(rows).size_bytes(), !consistency.in_rounds);
      table.inc(keys[7], 0, 3);
      co_await table.clock();
      co_await world.sleep(500ms);
      EXPECT_LT(world.bytes_carried - before, std::span(rows).size_bytes() * 3 / 2) << "no other row travels twice";
      world.freeze("shard 0", 1s);
      const auto start = world.elapsed();
      co_await table.read_rows(keys, rows);
      EXPECT_EQ(world.elapsed(), start);
      EXPECT_EQ(rows[7 * 500], 3);
    });
    EXPECT_THAT(errors, testing::IsEmpty());
  }
}

TEST(Prefetch, AKeyThatABatchRepeatsTravelsOnce) {
  Simulation world(0);
  const auto errors = world.run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse("t", RowSpec{500}, Add{}, asp());
    for (const ForClock clock : {ForClock::current, ForClock::next}) {
      const auto before = world.bytes_carried;
      table.prefetch(std::vector<RowKey>(100, 7), clock);
      co_await world.sleep(100ms);
      EXPECT_THAT(world.bytes_carried - before, testing::AllOf(testing::Gt(2000U), testing::Lt(10'000U)));
    }
  });
  EXPECT_THAT(errors, testing::IsEmpty());
}

TEST(Prefetch, SeveralTablesShareOneRoundTrip) {
  Simulation world(0);
  const auto errors = world.run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    std::vector<SparseTable<float>> tables;
    for (const auto* name : {"a", "b", "c"}) tables.push_back(co_await worker.sparse(name, RowSpec{}, Add{}, bsp()));
    const RowKey key = 5;
    for (const auto& table : tables) table.prefetch({&key, 1}, ForClock::current);
    co_await tables.back().read_row(key);
    world.freeze("shard 0", 1s);
    const auto start = world.elapsed();
    for (const auto& table : tables) co_await table.read_row(key);
    EXPECT_EQ(world.elapsed(), start);
  });
  EXPECT_THAT(errors, testing::IsEmpty());
}

}  // namespace
}  // namespace paceline::test
