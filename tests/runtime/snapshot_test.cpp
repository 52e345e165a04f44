#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;

// Trains for `steps`, from `start` if there is one.
Snapshot train(const Options& options, Rule rule, const Snapshot* start, int steps) {
  Simulation world(options.shards);
  Snapshot result;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    const Schedule schedule{.kind = Schedule::Kind::cosine, .warmup_samples = 50, .total_samples = 500};
    const Table table = co_await worker.dense("t", toy_tensors, rule, bsp(), schedule);
    if (start != nullptr) {
      co_await train_toy(table, worker.rank(), 15);  // To be overwritten.
      if (worker.rank() == 1) {
        co_await worker.load(*start);
      } else {
        co_await worker.cut();
      }
    }
    co_await train_toy(table, worker.rank(), steps);
    result = co_await worker.snapshot();
  });
  EXPECT_THAT(errors, IsEmpty());
  return result;
}

TEST(Snapshots, AJobResumedOnAnotherShardCountEndsWithTheSameBits) {
  for (const Rule rule :
       {Rule(Adam{.lr = 0.01F}), Rule(Sgd{.lr = 0.1F, .momentum = 0.9F}), Rule(AdaGrad{.lr_decay = 1})}) {
    const Snapshot half = train(job_of(2, 1), rule, nullptr, 10);
    const TableState resumed = train(job_of(2, 3), rule, &half, 10).tables.at("t");
    const TableState whole = train(job_of(2, 2), rule, nullptr, 20).tables.at("t");
    EXPECT_EQ(resumed.clock, 20U);
    EXPECT_EQ(resumed.samples, 20U * 21);
    for (const auto& [name, tensor] : whole.tensors) {
      EXPECT_TRUE(resumed.tensors.at(name).weights == tensor.weights) << name;
      EXPECT_TRUE(resumed.tensors.at(name).slots == tensor.slots) << name;
      EXPECT_EQ(resumed.tensors.at(name).steps, tensor.weights.empty() ? 0U : 20U) << name;
    }
  }
}

TEST(Snapshots, TakeASparesMemoryAndNothingElseOfIt) {
  Simulation world(0);
  const auto errors = world.run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Adam{}, bsp());
    Snapshot spare = co_await worker.snapshot();
    spare.tables["t"].tensors["b"].slots["stale"] = {1};
    const float* memory = spare.tables["t"].tensors["b"].slots["exp_avg"].data();
    co_await train_toy(table, 0, 2);
    Snapshot fresh = co_await worker.snapshot();
    auto taking = worker.snapshot("", std::move(spare));
    Snapshot recycled = co_await std::move(taking);
    EXPECT_EQ(recycled.tables["t"].tensors["b"].slots["exp_avg"].data(), memory);
    EXPECT_TRUE(recycled.tables["t"].tensors["b"].slots == fresh.tables["t"].tensors["b"].slots);
    EXPECT_TRUE(recycled.tables["t"].tensors["b"].weights == fresh.tables["t"].tensors["b"].weights);
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Snapshots, ACutLevelsTheClocksAndSharesEachWorkersState) {
  Simulation world(0);
  const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{.momentum = 0.9F}, ssp(1));
    co_await train_toy(table, worker.rank(), worker.rank() == 0 ? 2 : 9);  // Far past the bound.
    const std::string state(worker.rank() == 0 ? 3 : 5000, 'x');
    const Snapshot snapshot = co_await worker.snapshot(state);
    EXPECT_EQ(table.clock(), 9U);
    EXPECT_THAT(snapshot.workers, ElementsAre("xxx", std::string(5000, 'x')));
    const TensorState& tensor = snapshot.tables.at("t").tensors.at("b");
    EXPECT_EQ(tensor.weights, weights_of(table)[1]);
    EXPECT_THAT(tensor.slots, ElementsAre(Key("momentum_buffer/0"), Key("momentum_buffer/1")));
  });
  EXPECT_THAT(errors, IsEmpty());
}

}  // namespace
}  // namespace paceline::test
