// Workers push a table's chunks in another order than that of depth.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::IsEmpty;

// By depth, and so by falling name, "e" would leave first and "a" last.
const std::vector<std::size_t> b_first{1, 0, 4};

// Whether a part of "b" comes back while "e" is not ready.
awaitable<bool> b_overtakes_e(Simulation& world, Table table) {
  const auto before = weights_of(table)[1];
  fill_gradient(table, 1);
  Step step = table.begin(1);
  step.ready(1);
  co_await world.sleep(1s);
  const bool has_come_back = weights_of(table)[1] != before;
  co_await step.finish();
  co_return has_come_back;
}

TEST(PushOrder, LetsATensorLeaveBeforeADeeperOneUntilTheNextCut) {
  Simulation world(1);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, bsp());
    EXPECT_FALSE(co_await b_overtakes_e(world, table));
    table.set_push_order(b_first);
    for (int step = 0; step < 2; ++step) EXPECT_TRUE(co_await b_overtakes_e(world, table));
    co_await worker.cut();
    EXPECT_FALSE(co_await b_overtakes_e(world, table));
  };
  EXPECT_THAT(world.run(job_of(2, 2, 1), work), IsEmpty());
}

TEST(PushOrder, ChangesNoBitEvenIfAShardIsLost) {
  const auto train = [](Consistency consistency, bool reorders) {
    Simulation world(2);
    Weights result;
    const auto work = [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Adam{.lr = 0.01F}, consistency);
      if (reorders) table.set_push_order(b_first);
      co_await train_toy(table, worker.rank(), 3);
      if (reorders && !consistency.on_ring && worker.rank() == 0) world.kill("shard 1");
      co_await train_toy(table, worker.rank(), 5);
      result = weights_of(table);
    };
    auto errors = world.run(job_of(3, 2, 1), work);
    errors.erase("shard 1");
    EXPECT_THAT(errors, IsEmpty());
    return result;
  };
  for (const auto& consistency : {bsp(), allreduce()}) EXPECT_EQ(train(consistency, true), train(consistency, false));
}

TEST(PushOrder, IsKeptByAWorkerThatSendsAgainWhileAnotherHasYetToBegin) {
  Simulation world(2);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const std::vector<TensorSpec> tensors{{"a", {9000}}, {"b", {9000}}};
    const Table table = co_await worker.dense("t", tensors, Add{}, bsp());
    const std::vector<std::size_t> reversed{0, 1};
    table.set_push_order(reversed);
    if (worker.rank() == 1) {
      co_await world.sleep(1s);
      world.kill("shard 1");
      co_await world.sleep(2s);
    }
    std::ranges::fill(table.gradient(0), 1.0F);
    co_await table.push_pull(1);
    EXPECT_EQ(table.weights(0)[8999], 2);
  };
  EXPECT_THAT(world.run(job_of(2, 2, 2), work), testing::ElementsAre(testing::Key("shard 1")));
}

TEST(PushOrder, IsRefusedForATensorThatIsNotThereAndWithinAStep) {
  Simulation world(3);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, bsp());
    const std::vector<std::size_t> beyond{5};
    EXPECT_THAT(error_of([&] { table.set_push_order(beyond); }), HasSubstr("there is no tensor 5"));
    Step step = table.begin(1);
    EXPECT_THAT(error_of([&] { table.set_push_order(b_first); }), HasSubstr("has an operation under way"));
    co_await step.finish();
  };
  EXPECT_THAT(world.run(job_of(1), work), IsEmpty());
}

}  // namespace
}  // namespace paceline::test
