// Tables on a ring, in seeded virtual time. Each test runs on the ring itself, where the table is many chunks, and on
// the butterfly, where it is one.

#include <limits>

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatEq;
using testing::FloatNear;
using testing::IsEmpty;
using testing::Pair;
using testing::Pointwise;

class Ring : public testing::TestWithParam<std::string> {
 protected:
  static Options job(std::uint32_t workers, std::uint32_t window = 0) {
    return {.workers = workers, .shards = 0, .chunk_bytes = GetParam() == "ring" ? 4096U : 65536U, .window = window};
  }

  // Trains with uneven passes, from `start` if there is one. Only the last rank takes the snapshot.
  static Snapshot train(std::uint64_t seed, const Options& options, Consistency consistency, int steps,
                        const Snapshot* start = nullptr) {
    Simulation world(seed);
    Snapshot result;
    std::vector<Weights> ends;
    const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Adam{.lr = 0.01F, .eps = 0.01F}, consistency);
      if (start != nullptr && worker.rank() == 1) co_await worker.load(*start);
      if (start != nullptr && worker.rank() != 1) co_await worker.cut();
      for (int round = 0; round < steps; ++round) {
        const Weights before = weights_of(table);
        fill_toy_gradient(table, worker.rank());
        Step step = table.begin(10 + worker.rank());
        for (std::size_t tensor = toy_tensors.size(); tensor-- > 0;) {
          co_await world.sleep(world.random_duration(3ms));
          EXPECT_TRUE(weights_of(table)[tensor] == before[tensor]) << "weights changed under the pass";
          step.ready(tensor);
        }
        co_await step.finish();
      }
      if (worker.rank() + 1 == worker.workers()) result = co_await worker.snapshot();
      if (worker.rank() + 1 != worker.workers()) co_await worker.cut();
      ends.push_back(weights_of(table));
    });
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_TRUE(std::ranges::count(ends, ends.at(0)) == std::ssize(ends)) << "the workers' weights differ";
    return result;
  }

  static TensorState tensor_of(const Snapshot& snapshot) { return snapshot.tables.at("t").tensors.at("b"); }
};

TEST_P(Ring, RepeatsItselfAndEqualsBspWithinRounding) {
  for (std::uint32_t workers = 1; workers <= 7; ++workers) {
    SCOPED_TRACE(testing::Message() << workers << " workers");
    const auto expected = tensor_of(train(0, job_of(workers), bsp(), 4));
    const auto got = tensor_of(train(1, job(workers), allreduce(), 4));
    EXPECT_THAT(got.weights, Pointwise(FloatNear(1e-6F), expected.weights));
    EXPECT_THAT(got.slots.at("exp_avg"), Pointwise(FloatNear(1e-6F), expected.slots.at("exp_avg")));
    EXPECT_TRUE(tensor_of(train(2, job(workers, 1), allreduce(), 4)).weights == got.weights);
  }
}

TEST_P(Ring, ResumesFromASnapshotWithTheSameBits) {
  const Snapshot half = train(0, job(3), allreduce(), 3);
  const Snapshot resumed = train(1, job(3), allreduce(), 3, &half);
  const Snapshot whole = train(2, job(3), allreduce(), 6);
  EXPECT_TRUE(tensor_of(resumed).weights == tensor_of(whole).weights);
  EXPECT_TRUE(tensor_of(resumed).slots == tensor_of(whole).slots);
  EXPECT_EQ(tensor_of(resumed).steps, 6U);
  EXPECT_EQ(resumed.tables.at("t").samples, 6U * 33);
}

TEST_P(Ring, MeanPassesBadNumbersOnAndAddSums) {
  Simulation world(0);
  Options options = job(3);
  options.shards = 1;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    for (const auto& consistency : {allreduce(), bsp()}) {
      const Table mean =
          co_await worker.dense(consistency.on_ring ? "ring" : "shards", toy_tensors, Mean{}, consistency);
      fill_gradient(mean, static_cast<float>(worker.rank()));
      if (worker.rank() == 1) mean.gradient(4)[9] = std::numeric_limits<float>::infinity();
      co_await mean.push_pull(1 + worker.rank());
      EXPECT_THAT(mean.weights(1), Each(FloatEq(8.0F / 6)));
      EXPECT_TRUE(std::isinf(mean.weights(4)[9]));
    }
    const Table sum = co_await worker.dense("sum", toy_tensors, Add{}, allreduce());
    fill_gradient(sum, static_cast<float>(worker.rank()));
    Step step = sum.begin(1);
    step.unused(0);
    if (worker.rank() == 2) step.unused(4);
    co_await step.finish();
    co_await sum.pull();
    EXPECT_THAT(weights_of(sum), ElementsAre(Each(0.0F), Each(3.0F), IsEmpty(), Each(3.0F), Each(1.0F)));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST_P(Ring, AMemberThatGoesToACutEarlyIsNamedAtOnce) {
  Simulation world(1);
  const auto errors = world.run(job(4), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, allreduce());
    co_await train_toy(table, worker.rank(), worker.rank() == 2 ? 2 : 3);
    co_await worker.cut();
  });
  EXPECT_THAT(errors, AllOf(testing::SizeIs(5), Each(Pair(testing::_, HasSubstr("worker 2 went to a cut while")))));
  EXPECT_LT(world.ended_at["worker 0"], 3s);
}

TEST_P(Ring, IsFormedAgainWhenAMemberLeavesOrDies) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    const auto errors = world.run(job(4), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, allreduce());
      fill_gradient(table, 1);
      co_await table.push_pull(1);
      co_await world.sleep(100ms);
      if (worker.rank() == 2 && seed % 2 == 1) world.kill("worker 2");
      if (worker.rank() == 2) co_return;
      for (int step = 0; step < 3; ++step) {
        fill_gradient(table, 1);
        const StepResult result = co_await table.push_pull(1);
        EXPECT_EQ(result.incomplete, step == 0);
        EXPECT_THAT(weights_of(table), Each(Each(static_cast<float>(4 + 3 * step))));
      }
    });
    EXPECT_THAT(errors, Each(Pair("worker 2", testing::_)));
    EXPECT_LT(world.ended_at["worker 0"], 2s);
  }
}

// The member dies at any moment. A step that was incomplete is taken again, as all_reduce()'s callers do.
TEST_P(Ring, IsFormedAgainBesideOtherTables) {
  int whole_runs = 0;
  for (std::uint64_t seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    std::map<std::uint32_t, std::vector<float>> seen;
    const bool has_rounds_on_shards = seed % 2 == 0;
    Options options = job(4);
    options.shards = 1;
    auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      std::vector<Table> tables;
      tables.push_back(co_await worker.dense("first", toy_tensors, Mean{}, allreduce()));
      tables.push_back(co_await worker.dense("second", toy_tensors, Mean{}, allreduce()));
      const Table sum = co_await worker.dense("sum", toy_tensors, Add{}, has_rounds_on_shards ? bsp() : asp());
      for (int step = 0; step < 8; ++step) {
        if (worker.rank() == 2 && step == 1)
          world.schedule("", world.random_duration(60ms), [&] { world.kill("worker 2"); });
        for (const Table& table : tables) {
          for (bool is_incomplete = true; is_incomplete;) {
            fill_gradient(table, static_cast<float>(step + (&table == tables.data() ? 0 : 100)));
            const StepResult result = co_await table.push_pull(1);
            is_incomplete = result.incomplete;
          }
          const auto expected = static_cast<float>(step + (&table == tables.data() ? 0 : 100));
          EXPECT_THAT(weights_of(table), Each(Each(testing::FloatNear(expected, 1e-4F))));
          seen[worker.rank()].push_back(static_cast<float>(table.clock()));
        }
        fill_gradient(sum, 1);
        co_await sum.push_pull(1);
      }
      co_await tables.front().push_pull(1);  // So that nobody leaves while another is still in the steps above.
    });
    errors.erase("worker 2");
    if (has_rounds_on_shards && !errors.empty()) {
      EXPECT_THAT(errors, Each(Pair(testing::_, HasSubstr("some had gone on to table 'sum'"))));
      continue;
    }
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_THAT((std::vector{seen[1], seen[3]}), Each(seen[0]));
    ++whole_runs;
  }
  EXPECT_GT(whole_runs, 24);
}

INSTANTIATE_TEST_SUITE_P(Both, Ring, testing::Values("ring", "butterfly"),
                         [](const auto& named) { return named.param; });

}  // namespace
}  // namespace paceline::test
