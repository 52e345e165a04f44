#include <limits>
#include <numeric>

#include "runtime/server/shard_rows.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::IsEmpty;
using testing::Pointwise;

template <class Work>
awaitable<std::string> failure_of(Work work) {
  try {
    co_await std::move(work);
  } catch (const Error& error) {
    co_return error.what();
  }
  co_return "(no error)";
}

void expect_success(const Options& options, const Simulation::Work& work) {
  EXPECT_THAT(Simulation(options.shards).run(options, work), IsEmpty());
}

constexpr RowSpec drawn_rows{.width = 37, .initial = {Initialiser::Kind::normal, 0.5F, 2, 7}};
constexpr Schedule falling{.kind = Schedule::Kind::cosine, .warmup_samples = 50, .total_samples = 500};

// At each clock, each worker has a gradient for some of 200 rows.
awaitable<void> train_rows(SparseTable<float> table, std::uint32_t rank, int clocks) {
  for (; clocks > 0; --clocks) {
    std::vector<RowKey> keys;
    for (RowKey key = (rank + table.clocks()) % 3; key < 200; key += 2 + rank) keys.push_back(key << 40);
    std::vector<float> rows(keys.size() * drawn_rows.width);
    co_await table.read_rows(keys, rows);
    for (std::size_t at = 0; at < rows.size(); ++at) rows[at] = toy_gradient(rows[at], rank, table.clocks(), at);
    table.inc_rows(keys, rows);
    co_await table.clock(10 + rank);
  }
}

Snapshot trained_rows(std::uint32_t shards, Rule rule, const Snapshot* start, int clocks) {
  Snapshot result;
  expect_success(job_of(2, shards), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse("t", drawn_rows, rule, bsp(), falling);
    if (start != nullptr) {
      table.inc(1, 0, 1);  // To be overwritten.
      co_await train_rows(table, worker.rank(), 9);
      auto turn = worker.rank() == 1 ? failure_of(worker.load(*start)) : failure_of(worker.cut());
      EXPECT_EQ(co_await std::move(turn), "(no error)");
    }
    co_await train_rows(table, worker.rank(), clocks);
    result = co_await worker.snapshot();
  });
  return result;
}

const std::array<Rule, 5> row_rules{Add{}, Sgd{0.1F, 0.9F, 0.01F, true}, Adam{.lr = 0.01F}, AdamW{.lr = 0.01F},
                                    AdaGrad{.lr_decay = 1, .initial_accumulator_value = 0.5F}};

TEST(SparseRows, AJobResumedOnAnotherShardCountEndsWithTheSameBits) {
  for (const Rule& rule : row_rules) {
    const Snapshot half = trained_rows(1, rule, nullptr, 4);
    const SparseState resumed = trained_rows(3, rule, &half, 4).sparse_tables.at("t");
    const SparseState whole = trained_rows(2, rule, nullptr, 8).sparse_tables.at("t");
    EXPECT_EQ(std::pair(resumed.clock, resumed.samples), std::pair(std::uint64_t{8}, std::uint64_t{8} * 21));
    EXPECT_EQ(resumed.keys.size(), 200U);
    EXPECT_TRUE(std::ranges::is_sorted(resumed.keys));
    EXPECT_TRUE(std::tie(resumed.keys, resumed.floats, resumed.slots, resumed.steps) ==
                std::tie(whole.keys, whole.floats, whole.slots, whole.steps));
  }
}

// A row that nobody has a gradient for is like a tensor that is unused.
TEST(SparseRows, EachRuleTreatsARowAsADenseTableTreatsATensor) {
  for (const Rule& rule : row_rules) {
    for (Consistency consistency : {bsp(), ssp(0)}) {
      consistency.correction = Correction::none;
      expect_success(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
        const std::vector<TensorSpec> tensors{{"0", {5}}, {"1", {5}}, {"2", {5}}};
        const Schedule schedule = consistency.in_rounds ? falling : Schedule();
        Consistency warmed_up = consistency;  // Only on a dense table does Adam's push scale start lower.
        if (std::holds_alternative<Adam>(rule) || std::holds_alternative<AdamW>(rule))
          warmed_up.push_scale = std::sqrt(0.5F);
        const Table dense = co_await worker.dense("dense", tensors, rule, warmed_up, schedule);
        const auto sparse = co_await worker.sparse("sparse", RowSpec{5}, rule, consistency, schedule);
        for (std::uint64_t clock = 0; clock < 12; ++clock) {
          Step step = dense.begin(10 + worker.rank());
          for (RowKey key = 0; key < 3; ++key) {
            const auto row = co_await sparse.read_row(key);
            EXPECT_THAT(row,
                        Pointwise(FloatNear(1e-5F), std::vector(dense.weights(key).begin(), dense.weights(key).end())));
            // Pushes that are applied singly come in any order, so there only one worker has each row.
            if ((key + clock) % 4 == 0 || ((key == 0 || !consistency.in_rounds) && key % 2 != worker.rank())) {
              step.unused(key);
              continue;
            }
            for (std::size_t at = 0; at < 5; ++at)
              dense.gradient(key)[at] = toy_gradient(-row[at], worker.rank(), clock, at);
            sparse.inc_rows({&key, 1}, dense.gradient(key));
          }
          co_await step.finish();
          co_await sparse.clock(10 + worker.rank());
        }
      });
    }
  }
}

TEST(SparseRows, StartFromTheirKeyAndTheSeed) {
  expect_success(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
    std::vector<RowKey> keys(1000);
    std::iota(keys.begin(), keys.end(), ~RowKey{0} - 500);
    for (const auto kind : {Initialiser::Kind::uniform, Initialiser::Kind::normal}) {
      RowSpec spec = drawn_rows;
      spec.initial.kind = kind;
      const bool is_normal = kind == Initialiser::Kind::normal;
      const auto table = co_await worker.sparse(std::to_string(static_cast<int>(kind)), spec, Add{}, bsp());
      std::vector<float> rows(keys.size() * spec.width);
      co_await table.read_rows(keys, rows);
      const auto count = static_cast<double>(rows.size());
      EXPECT_NEAR(std::accumulate(rows.begin(), rows.end(), 0.0) / count, 0.5, 0.03);
      EXPECT_NEAR(std::inner_product(rows.begin(), rows.end(), rows.begin(), 0.0) / count - 0.25,
                  is_normal ? 4 : 4.0 / 3, 0.1);
      // Checkpoints leave such rows out, so these values must never change.
      EXPECT_NEAR(rows[0], is_normal ? 2.657851 : 0.063633, 1e-5);
      table.inc(keys[0], 36, 1);
      co_await table.clock();
      const auto row = co_await table.read_row(keys[0]);
      EXPECT_THAT(std::vector(row.begin() + 35, row.end()), ElementsAre(rows[35], rows[36] + 1));
    }
  });
}

TEST(SparseRows, OddBatchesHaveTheirDocumentedResultsAndLeaveTheTableWhole) {
  expect_success(job_of(1, 3), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse<std::int32_t>("t", RowSpec{2}, Add{}, ssp(1));
    const std::array<RowKey, 3> keys{5, 6, 5};
    std::array rows{1, 2, 3, 4, 10, 20};
    table.inc_rows(keys, rows);
    table.inc_rows({}, {});
    EXPECT_THAT(error_of([&] { table.inc_rows(keys, std::span(rows).first(5)); }),
                HasSubstr("3 keys need 6 values, not 5"));
    EXPECT_THAT(error_of([&] { table.inc(5, 2, 1); }), HasSubstr("no element 2"));
    const auto why = co_await failure_of(table.read_rows(keys, std::span(rows).first(4)));
    EXPECT_THAT(why, HasSubstr("has a width of 2"));
    co_await table.read_rows({}, {});
    ClockResult result = co_await table.clock();
    EXPECT_EQ(result.messages, 3U);
    co_await table.read_rows(keys, rows);
    EXPECT_THAT(rows, ElementsAre(11, 22, 3, 4, 11, 22));

    constexpr auto most = std::numeric_limits<std::int32_t>::max();
    table.inc(5, 0, most - 10);
    table.inc(5, 1, 1);
    table.inc(6, 0, most - 3);
    for (const auto value : {most, most, -most}) table.inc(7, 0, value);
    result = co_await table.clock();
    EXPECT_EQ(result.rows_refused, 2U);
    co_await table.read_rows(keys, rows);
    EXPECT_THAT(rows, ElementsAre(11, 22, most, 4, 11, 22));
  });
}

TEST(SparseRows, ANaNCostsOnlyItsRowAndItsSendersPart) {
  Simulation world(0);
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse("t", RowSpec{}, Sgd{.lr = 4}, bsp());
    const std::array<RowKey, 3> keys{0, 1, 2};
    std::array rows{worker.rank() == 1 ? NAN : 1, 1.0F, 3e38F};
    table.inc_rows(keys, rows);
    const ClockResult result = co_await table.clock();
    EXPECT_EQ(result.rows_refused, 1 + worker.rank());
    co_await table.read_rows(keys, rows);
    EXPECT_THAT(rows, ElementsAre(-2, -4, 0));
  });
  EXPECT_THAT(errors, IsEmpty());
  EXPECT_THAT(world.warnings, testing::Contains(HasSubstr("dropped 2 rows of a push to table 't' from worker 1")));
}

TEST(SparseRows, ATableAtItsLimitTakesNoNewRowAndGoesOn) {
  expect_success(job_of(1), [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse("t", RowSpec{.width = 250, .shard_bytes = 10'500}, Add{}, ssp(5));
    for (const auto* complaint : {"(no error)", "limit of 10500 bytes on shard 0"}) {
      for (RowKey key = 0; key < 10 + 3 * table.clocks(); ++key) {
        co_await table.read_row(key);
        table.inc(key, 0, 1);
      }
      const auto why = co_await failure_of(table.clock());
      EXPECT_THAT(why, HasSubstr(complaint));
    }
    EXPECT_EQ(table.clocks(), 2U);
    for (RowKey key = 0; key < 13; ++key) {
      const auto row = co_await table.read_row(key);
      EXPECT_EQ(row[0], key < 10 ? 2 : 0);
    }
    co_await table.clock();
  });
}

TEST(SparseRows, AllTablesAndShardsOfAHostShareOneBudget) {
  const std::vector<std::string> shards{"10.0.0.1:1", "10.0.0.2:1", "10.0.0.1:2", "10.0.0.1:3"};
  EXPECT_EQ(share_of_host(4000, shards, 2), 1000U);
  EXPECT_EQ(share_of_host(4000, shards, 1), 3000U);

  RowBudget budget{.limit_bytes = 10'500};
  const TableSpec spec{.plan = {Add{}}, .rows = RowShape{.width = 250}};
  RowStore first(spec, 0, budget);
  RowStore second(spec, 0, budget);
  const auto rows_taken = [](RowStore& store, RowKey wanted) {
    for (RowKey key = 0; key < wanted; ++key) store.install(RowBlock{"", {250, {key}, std::vector<float>(250)}});
    return store.records().size();
  };
  EXPECT_EQ(rows_taken(first, 7), 7U);
  EXPECT_EQ(rows_taken(second, 7), 3U);
  first.reset();
  second.reset();
  EXPECT_EQ(rows_taken(second, 20), 10U);
}

TEST(SparseRows, WhatCannotBeIsRefusedByName) {
  expect_success(job_of(1), [&](Worker& worker) -> awaitable<void> {
    std::vector<std::string> why;
    why.push_back(co_await failure_of(worker.sparse("t", RowSpec{0}, Add{}, bsp())));
    why.push_back(co_await failure_of(worker.sparse("t", RowSpec{.initial = {.spread = NAN}}, Add{}, bsp())));
    why.push_back(co_await failure_of(worker.sparse("t", RowSpec{}, Add{}, allreduce())));
    why.push_back(co_await failure_of(worker.sparse<std::int32_t>("t", RowSpec{}, Adam{}, bsp())));
    const auto table = co_await worker.sparse("t", RowSpec{}, Adam{}, bsp());
    table.inc(3, 0, 1);
    why.push_back(co_await failure_of(table.clock(0)));
    co_await table.clock();
    const Snapshot good = co_await worker.snapshot();
    std::vector<Snapshot> bad(5, good);
    bad[0].sparse_tables.clear();
    bad[1].sparse_tables["t"].width = 2;
    bad[2].sparse_tables["t"].keys.push_back(4);
    bad[3].sparse_tables["t"].slots["exp_avg_sq"][0] = -1;
    bad[4].sparse_tables["t"] = {1, {2, 2}, {0, 0}};
    for (const Snapshot& snapshot : bad) why.push_back(co_await failure_of(worker.load(snapshot)));
    EXPECT_THAT(why, ElementsAre(HasSubstr("width of 0"), HasSubstr("spread of nan"), HasSubstr("other than bsp"),
                                 HasSubstr("an optimizer for integers"), HasSubstr("over 0 samples"),
                                 HasSubstr("no sparse table 't'"), HasSubstr("width of 2"), HasSubstr("for each key"),
                                 HasSubstr("row 3"), HasSubstr("do not rise")));
    const auto row = co_await table.read_row(3);
    EXPECT_EQ(row, good.sparse_tables.at("t").floats);
  });
}

TEST(SparseRows, ALostShardIsNamedAndNeverReplacedByAnEmptyOne) {
  Simulation world(0);
  Options options = job_of(2, 2);
  options.replicas = 1;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    const auto table = co_await worker.sparse("t", drawn_rows, Add{}, ssp(1));
    co_await train_rows(table, worker.rank(), 3);
    if (worker.rank() == 0) world.kill("shard 1");
    co_await train_rows(table, worker.rank(), 3);
  });
  for (const auto* role : {"worker 0", "worker 1"}) {
    EXPECT_THAT(errors.at(role), AllOf(HasSubstr("lost shard 1"), HasSubstr("resume from a checkpoint")));
  }
}

}  // namespace
}  // namespace paceline::test
