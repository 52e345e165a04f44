// Admission and expiry: what they keep, and that no failure, resumption or count of shards changes that.

#include <numeric>

#include <paceline/checkpoint.hpp>

#include "runtime/partition/row_store.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/sparse/clicks.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/seeds.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr RowSpec fleeting_rows{.width = 2, .admit_after = 3, .expire_after = 5};

// What the manual says of pushes that add 1, with a map for the counter.
SparseState expected_after(std::uint64_t clocks, std::uint32_t workers) {
  std::map<RowKey, std::pair<std::uint32_t, std::uint64_t>> seen;  // Pushes, and the clocks ended at the last.
  for (std::uint64_t clock = 0; clock < clocks; ++clock) {
    for (std::uint32_t rank = 0; rank < workers; ++rank) {
      for (const RowKey key : clicks_at(clock, rank)) seen[key] = {seen[key].first + 1, clock + 1};
    }
    std::erase_if(seen, [&](const auto& each) { return clock + 1 - each.second.second >= fleeting_rows.expire_after; });
  }
  SparseState state{.width = 2, .clock = clocks, .samples = clocks * workers};
  for (const auto& [key, each] : seen) {
    const bool has_row = each.first >= fleeting_rows.admit_after;
    (has_row ? state.keys : state.counts.keys).push_back(key);
    (has_row ? state.ages : state.counts.ages).push_back(clocks - each.second);
    if (!has_row) state.counts.pushes.push_back(each.first);
    if (has_row)
      state.floats.insert(state.floats.end(), 2, static_cast<float>(each.first - fleeting_rows.admit_after + 1));
  }
  return state;
}

TEST(Expiry, RowsAndCountsAreThoseOfTheManualThroughTwoFailoversAndAResumption) {
  const SparseState wanted = expected_after(40, 2);
  ASSERT_GT(std::min(wanted.keys.size(), wanted.counts.keys.size()), 15U);
  for_each_seed(PACELINE_SANITIZED ? 3 : 20, [&](std::uint64_t seed) {
    const Scratch scratch;
    Simulation world(seed);
    auto errors = world.run(job_of(2, 3), [&](Worker& worker) -> awaitable<void> {
      const auto table = co_await worker.sparse("t", fleeting_rows, Add{}, bsp());
      for (const auto* victim : {"shard 0", "shard 1"}) {
        co_await push_clicks(table, 2, worker.rank(), 6);
        if (worker.rank() == 0)
          world.schedule("", world.random_duration(10ms), [&world, victim] { world.kill(victim); });
        co_await push_clicks(table, 2, worker.rank(), 10);
        co_await world.sleep(2s);
        co_await worker.cut();
      }
      Pin pin = co_await worker.pin();
      co_await push_clicks(table, 2, worker.rank(), 6);  // Every pinned row expires or changes.
      if (worker.rank() == 0) co_await pin.save(scratch.path() / "saved");
    });
    EXPECT_THAT(errors, testing::Each(testing::Key(testing::AnyOf("shard 0", "shard 1"))));
    EXPECT_TRUE(read_checkpoint(scratch.path() / "saved").sparse_tables.at("t") == expected_after(32, 2));

    errors = Simulation(seed).run(job_of(2, 1 + seed % 4), [&](Worker& worker) -> awaitable<void> {
      const auto table = co_await worker.sparse("t", fleeting_rows, Add{}, bsp());
      co_await push_clicks(table, 2, worker.rank(), 3);  // To be overwritten.
      co_await worker.resume(scratch.path() / "saved");
      co_await push_clicks(table, 2, worker.rank(), 8);
      const Snapshot end = co_await worker.snapshot();
      EXPECT_TRUE(end.sparse_tables.at("t") == wanted);
    });
    EXPECT_THAT(errors, IsEmpty());
  });
}

TEST(Expiry, AWorkerReadsTheFirstRowBeforeAdmissionAndAfterExpiryEvenThroughItsCache) {
  const auto errors = Simulation(0).run(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
    const RowSpec spec{.initial = {.mean = 100}, .admit_after = 2, .expire_after = 3};
    const auto table = co_await worker.sparse("t", spec, Add{}, ssp(2));
    std::vector<float> seen;
    for (const bool pushes : {true, true, true, false, false, false, true, true}) {
      if (pushes) table.inc(7, 0, 1);
      co_await table.clock();
      const auto row = co_await table.read_row(7);
      seen.push_back(row[0]);
    }
    EXPECT_THAT(seen, ElementsAre(100, 101, 102, 102, 102, 100, 100, 101));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Expiry, ARoundCountsEachWorkersPushAndAnExpiredRowLosesItsRulesState) {
  const auto errors = Simulation(0).run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse("t", RowSpec{.admit_after = 2, .expire_after = 100}, Adam{}, bsp());
    std::vector<SparseState> states;
    for (int life = 0; life < 2; ++life) {
      table.inc(1, 0, 1);
      if (worker.rank() == 0) table.inc(2, 0, 1);
      co_await table.clock();
      const Snapshot now = co_await worker.snapshot();
      states.push_back(now.sparse_tables.at("t"));
      states.back().clock = states.back().samples = 0;
      for (int clock = 0; clock < 100; ++clock) co_await table.clock();
    }
    EXPECT_THAT(states[0].keys, ElementsAre(1));
    EXPECT_THAT(states[0].counts.keys, ElementsAre(2));
    EXPECT_TRUE(states[0] == states[1]);
  });
  EXPECT_THAT(errors, IsEmpty());
}

// It has 262,144 entries.
TEST(Admission, AFullCounterForgetsTheSameOldKeysOnAnyShardsAndAdmitsNoneEarly) {
  std::vector<SparseState> ends;
  for (const std::uint32_t shards : {1U, 3U}) {
    Options options = job_of(1, shards);
    options.chunk_bytes = 1 << 20;
    const auto errors = Simulation(0).run(options, [&](Worker& worker) -> awaitable<void> {
      const auto table = co_await worker.sparse("t", RowSpec{.admit_after = 2, .counter_bytes = 4 << 20}, Add{}, bsp());
      std::vector<RowKey> keys(100'000);
      const std::vector<float> ones(keys.size(), 1);
      for (const RowKey batch : {6, 2, 4, 1, 5, 3, 0, 0, 6}) {
        std::iota(keys.begin(), keys.end(), batch * keys.size());
        table.inc_rows(keys, ones);
        co_await table.clock();
      }
      const Snapshot end = co_await worker.snapshot();
      ends.push_back(end.sparse_tables.at("t"));
    });
    ASSERT_THAT(errors, IsEmpty());
  }
  EXPECT_TRUE(ends[0] == ends[1]);
  const auto admitted = [&](RowKey batch) {
    return std::ranges::count(ends[0].keys, batch, [](RowKey key) { return key / 100'000; });
  };
  EXPECT_LT(admitted(6), 5'000);
  EXPECT_GT(admitted(0), 85'000);
  EXPECT_EQ(admitted(0) + admitted(6), std::ssize(ends[0].keys));
  EXPECT_LE(ends[0].counts.keys.size(), 262'144U);
}

TEST(Expiry, TheMemoryOfExpiredRowsIsUsedAgain) {
  RowBudget budget{.limit_bytes = 1 << 30};
  RowStore store({.plan = {Add{}}, .rows = RowShape{.width = 2, .expire_after = 320}}, 0, budget);
  RowPush push{std::vector<float>(400)};
  const std::array pushes{&push};
  std::size_t most = 0;
  for (RowKey key = 0; key < 200'000;) {
    for (std::size_t at = 0; at < 100; ++at, ++key) std::memcpy(&push.records[at * 4], &key, sizeof key);
    store.apply(pushes, 0, 1, true);
    most = std::max(most, store.records().size());
  }
  EXPECT_GE(most, 32'000U);
  EXPECT_LE(most, 32'000U * 17 / 16);
  push.records.clear();
  for (int clock = 0; clock < 400; ++clock) store.apply(pushes, 0, 1, true);
  EXPECT_EQ(budget.used_bytes, 0U);
}

// The gradient is 1, so Adam's moments and the row follow from its count of updates.
TEST(Admission, ASaveUnderAspHasEachRowFromOneMomentWhileOthersPushNewKeys) {
  const Scratch scratch;
  const RowSpec spec{.width = 3, .admit_after = 2, .expire_after = 9};
  Consistency consistency = asp();
  consistency.push_scale = 1;
  Snapshot at_cut;
  Simulation world(3);
  auto errors = world.run(job_of(3, 2), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse("t", spec, Adam{.lr = 1}, consistency);
    co_await push_clicks(table, 3, worker.rank(), 20 + static_cast<int>(worker.rank()));
    if (worker.rank() > 0) {
      at_cut = co_await worker.snapshot();
      co_return co_await push_clicks(table, 3, worker.rank(), 60);
    }
    Pin pin = co_await worker.pin();
    co_await world.sleep(10ms);
    co_await pin.save(scratch.path() / "saved");
  });
  ASSERT_THAT(errors, IsEmpty());
  errors = Simulation(0).run(job_of(1, 3), [&](Worker& worker) -> awaitable<void> {
    co_await worker.sparse("t", spec, Adam{.lr = 1}, consistency);
    co_await worker.resume(scratch.path() / "saved");
    const Snapshot resumed = co_await worker.snapshot();
    const SparseState& rows = resumed.sparse_tables.at("t");
    EXPECT_TRUE(rows == at_cut.sparse_tables.at("t"));
    EXPECT_GT(std::min(rows.keys.size(), rows.counts.keys.size()), 20U);
    for (std::size_t at = 0; at < rows.floats.size(); ++at) {
      const double steps = rows.steps[at / 3];
      EXPECT_NEAR(rows.floats[at], -steps, 1e-3 * steps);
      EXPECT_NEAR(rows.slots.at("exp_avg")[at], 1 - std::pow(0.9, steps), 1e-4);
      EXPECT_LT(rows.ages[at / 3], 9U);
    }
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Admission, SettingsThatCannotBeAreRefusedByName) {
  const auto verdict = [](RowShape shape) {
    shape.width = 1;
    return error_of(
        [&] { validate(TableSpec{.name = "t", .plan = {Add{}, bsp()}, .chunk_bytes = 4096, .rows = shape}); });
  };
  EXPECT_THAT(verdict({.admit_after = 0}), HasSubstr("admit_after is 0"));
  EXPECT_THAT(verdict({.admit_after = 65'536}), HasSubstr("from 1 to 65535"));
  EXPECT_THAT(verdict({.expire_after = max_age + 1}), HasSubstr("expire_after is"));
  EXPECT_THAT(verdict({.counter_bytes = 1000}), HasSubstr("counter_bytes is 1000"));
}

}  // namespace
}  // namespace paceline::test
