// Workers that are lost and workers that come late, one case at a time.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;
using testing::Pair;

Options late(Options options) {
  options.rank = Options::next_rank;
  return options;
}

// Returns the longest that a survivor's step took.
Duration longest_step(std::string_view mode, const std::function<void(Simulation&)>& strike, const char* complaint) {
  SCOPED_TRACE(mode);
  Simulation world(1);
  Duration longest{};
  world.schedule("", 1s, [&] { strike(world); });
  const auto errors = world.run(job_of(4, 2), [&](Worker& worker) -> awaitable<void> {
    const Table table =
        co_await worker.dense("t", toy_tensors, Sgd{.momentum = 0.9F}, mode_preset(mode, {.staleness = 2}));
    while (table.clock() < 300) {
      const auto start = world.elapsed();
      co_await world.sleep(40ms);
      co_await train_toy(table, worker.rank(), 1);
      if (worker.rank() != 1) longest = std::max(longest, world.elapsed() - start);
    }
    co_await worker.cut();
    EXPECT_THAT(worker.members(), ElementsAre(0, 2, 3));
    EXPECT_EQ(worker.lost(), 1U);
  });
  EXPECT_THAT(errors, ElementsAre(Pair("worker 1", HasSubstr(complaint))));
  EXPECT_THAT(world.warnings, ElementsAre(AllOf(HasSubstr("lost worker 1"), HasSubstr("goes on with 3"))));
  return longest;
}

TEST(Eviction, TheRestGoOnAtOnceAfterADeath) {
  for (const auto mode : whole_update_modes()) {
    EXPECT_LT(longest_step(mode, [](Simulation& world) { world.kill("worker 1"); }, ""), 300ms);
  }
}

TEST(Eviction, AFrozenOrCutOffWorkerIsToldWhy) {
  for (const auto mode : mode_names().first(4)) {
    EXPECT_LT(longest_step(mode, [](Simulation& world) { world.freeze("worker 1", 11s); }, "evicted"), 11s);
    EXPECT_LT(longest_step(mode, [](Simulation& world) { world.cut("worker 1", "shard 1"); }, "evicted"), 11s);
  }
}

TEST(Eviction, AShardThatIsCutOffFromMostWorkersGoesInTheirPlace) {
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    Options options = job_of(3, 2);
    options.replicas = seed % 2 == 0 ? 2 : 1;
    world.schedule("", 1s + world.random_duration(1s), [&] {
      for (std::uint64_t rank = seed % 4 / 2; rank < 3; ++rank) world.cut(fmt::format("worker {}", rank), "shard 1");
    });
    const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, seed % 3 == 0 ? asp() : bsp());
      while (world.elapsed() < 20s) {
        const StepResult result = co_await table.push_pull(1);
        if (result.cut_due) co_await worker.cut();
        co_await world.sleep(world.random_duration(200ms));
      }
      EXPECT_EQ(worker.lost(), 0U);
    });
    for (const char* role : {"worker 0", "worker 1", "worker 2", "the coordinator"}) {
      const auto error = errors.contains(role) ? errors.at(role) : "none";
      EXPECT_THAT(error, testing::StartsWith(options.replicas == 2 ? "none" : "lost shard 1")) << role;
    }
  }
}

TEST(Eviction, MostWorkersThatFreezeTogetherAreNoShardsFault) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    Simulation world(seed);
    world.schedule("", 1s + world.random_duration(1s), [&] {
      for (const char* host : {"worker 1", "worker 2"}) world.freeze(host, 15s);
    });
    const auto errors = world.run(job_of(3, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, bsp());
      while (world.elapsed() < 20s) {
        co_await table.push_pull(1);
        co_await world.sleep(100ms);
      }
    });
    EXPECT_THAT(errors, ElementsAre(Key("worker 1"), Key("worker 2"))) << seed;
  }
}

TEST(Eviction, ALatePushIsRefused) {
  Simulation world(0);
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
    fill_gradient(table, worker.rank() == 0 ? 1.0F : 100.0F);
    if (worker.rank() == 1) world.freeze("worker 1", 20s);
    co_await world.sleep(15s);  // In the simulation a frozen worker can still send.
    co_await table.push_pull(1);
    co_await world.sleep(15s);
    co_await table.pull();
    EXPECT_THAT(weights_of(table), Each(Each(1.0F)));
  });
  EXPECT_THAT(errors, ElementsAre(Key("worker 1")));
}

TEST(Eviction, AStuckWorkerIsNamedAndThenEvicted) {
  for (const bool in_step : {false, true}) {
    Simulation world(0);
    Options options = job_of(3);
    options.timeouts.wait = 20s;
    const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, in_step ? asp() : bsp());
      if (worker.rank() == 2 && !in_step) co_await world.sleep(1min);
      Step step = table.begin(1);
      if (worker.rank() == 2 && in_step) co_await world.sleep(1min);
      co_await step.finish();
      co_await worker.cut();
    });
    EXPECT_THAT(errors, ElementsAre(Pair("worker 2", HasSubstr("evicted"))));
    EXPECT_THAT(world.warnings, ElementsAre(HasSubstr("worker 2 (worker 2) is alive, but has made no progress at "
                                                      "clock 0 for 10 s; it will be evicted at 20 s"),
                                            HasSubstr("past the wait timeout")));
    EXPECT_LT(world.ended_at["the coordinator"], 23s);
  }
}

TEST(Eviction, AWorkerThatDawdlesAndThenHangsGoesBeforeAnyoneGivesUp) {
  Simulation world(0);
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, bsp());
    if (worker.rank() == 1) co_await world.sleep(9min);
    Step step = table.begin(1);
    if (worker.rank() == 1) co_await world.sleep(11min);
    co_await step.finish();
  });
  EXPECT_THAT(errors, ElementsAre(Key("worker 1")));
}

TEST(Eviction, OfTheLastWorkerFailsTheJobThoughAnotherLeftEarlier) {
  Simulation world(0);
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    if (worker.rank() == 0) co_return;
    co_await world.sleep(1min);
    world.kill("worker 1");
    co_await world.sleep(1s);
  });
  EXPECT_THAT(errors, Contains(Pair("the coordinator", HasSubstr("leaves 0 of the 1 needed"))));
}

TEST(Eviction, WorkersThatAllPauseBetweenStepsAreLeftAlone) {
  Simulation world(0);
  Options options = job_of(2);
  options.timeouts.wait = 20s;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, bsp());
    co_await world.sleep(1min + 3s * worker.rank());
    co_await table.push_pull(1);
  });
  EXPECT_THAT(errors, IsEmpty());
  EXPECT_THAT(world.warnings, IsEmpty());
}

TEST(Eviction, AWorkerThatNeverComesToACutGoes) {
  Simulation world(0);
  Options options = job_of(2);
  options.timeouts.wait = 20s;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, asp());
    while (worker.rank() == 1) {
      co_await world.sleep(1s);
      co_await table.push_pull(1);
    }
    co_await worker.cut();
  });
  EXPECT_THAT(errors, ElementsAre(Pair("worker 1", HasSubstr("kept the others waiting at a cut"))));
}

// A freeze is not counted as a stall, so the cut's deadline comes before the stuck worker's own.
TEST(Eviction, AWorkerThatIsLateForACutBecauseItWaitsForAnotherStays) {
  Simulation world(0);
  Options options = job_of(3);
  options.timeouts.wait = 20s;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, bsp());
    if (worker.rank() == 0) {
      world.freeze("worker 0", 8s);
      co_await world.sleep(2min);
    }
    if (worker.rank() < 2) co_await table.push_pull(1);
    co_await worker.cut();
  });
  EXPECT_THAT(errors, ElementsAre(Pair("worker 0", HasSubstr("kept the others waiting at a cut"))));
}

TEST(Eviction, StallsInARowDoNotOutlastThoseAtACut) {
  Simulation world(0);
  Options options = job_of(4);
  options.timeouts.wait = 20s;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, bsp());
    for (std::uint32_t step = 0; worker.rank() < 3; ++step) {
      if (step == worker.rank()) {
        world.freeze(fmt::format("worker {}", step), 8s);
        co_await world.sleep(2min);
      }
      co_await table.push_pull(1);
    }
    co_await worker.cut();
  });
  const auto is_late = HasSubstr("kept the others waiting at a cut");
  EXPECT_THAT(errors, ElementsAre(Pair("worker 0", is_late), Pair("worker 1", is_late), Pair("worker 2", is_late)));
}

TEST(CalledCuts, ChangeNoBitOfARound) {
  const auto train = [](std::uint64_t seed, Consistency consistency, bool calls) {
    Simulation world(seed);
    Weights result;
    std::map<std::uint64_t, int> cuts;
    const auto errors = world.run(job_of(3, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Adam{.lr = 0.01F}, consistency);
      while (table.clock() < 12) {
        if (calls && table.clock() == 2 + 3 * worker.rank()) worker.call_cut();
        fill_toy_gradient(table, worker.rank());
        const StepResult step = co_await table.push_pull(1);
        if (!step.cut_due) continue;
        ++cuts[table.clock()];
        (void)co_await worker.snapshot();
      }
      result = weights_of(table);
    });
    EXPECT_THAT(errors, IsEmpty());
    if (calls) {
      EXPECT_THAT(cuts, ElementsAre(Pair(3, 3), Pair(6, 3), Pair(9, 3)));
    }
    return result;
  };
  for (const auto& consistency : {bsp(), allreduce()}) {
    EXPECT_TRUE(train(1, consistency, true) == train(2, consistency, false));
  }
}

TEST(Joining, ALateWorkerStartsAtTheHighestClockWithTheRulesStateKept) {
  for (const auto mode : mode_names()) {
    SCOPED_TRACE(mode);
    Simulation world(2);
    world.add_guest(late(job_of(2, 2)));
    std::uint64_t highest = 0;
    std::uint64_t entered_at = 0;
    const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Adam{}, mode_preset(mode, {.staleness = 2}));
      if (worker.rank() == 2) {
        entered_at = table.clock();
        EXPECT_THAT(worker.states(), ElementsAre("here", "here", ""));
        EXPECT_NE(table.weights(1)[0], 0);
      }
      while (table.clock() < 100) {
        co_await world.sleep(20ms + 10ms * worker.rank());
        fill_toy_gradient(table, worker.rank());
        const StepResult step = co_await table.push_pull(1);
        if (!step.cut_due) continue;
        highest = std::max(highest, table.clock());
        co_await worker.cut("here");
      }
      const Snapshot snapshot = co_await worker.snapshot();
      EXPECT_GE(snapshot.tables.at("t").tensors.at("b").steps, drops_late(mode) ? 50U : 100U);
      EXPECT_THAT(worker.members(), ElementsAre(0, 1, 2));
    });
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_GT(entered_at, 10U);
    EXPECT_EQ(entered_at, highest);
  }
}

TEST(Joining, MomentumBuffersComeAndGoWithTheirWorkers) {
  Simulation world(0);
  world.add_guest(late(job_of(2)));
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{.momentum = 0.9F}, asp());
    if (worker.rank() < 2) co_await train_toy(table, worker.rank(), 3);
    if (worker.rank() == 0) co_return;
    if (worker.rank() == 1) {
      co_await world.sleep(2s);
      co_await worker.cut();
    }
    const Snapshot snapshot = co_await worker.snapshot();
    EXPECT_THAT(snapshot.tables.at("t").tensors.at("a").slots,
                ElementsAre(Pair("momentum_buffer/1", Each(testing::Ne(0))), Pair("momentum_buffer/2", Each(0))));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Joining, AnotherModelIsRefusedAndTheJobGoesOn) {
  Simulation world(0);
  world.add_guest(late(job_of(1)));
  const auto errors = world.run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    auto tensors = toy_tensors;
    if (worker.rank() == 1) tensors[0].shape = {4};
    const Table table = co_await worker.dense("t", tensors, Add{}, bsp());
    co_await world.sleep(3s);
    co_await table.push_pull(1);
  });
  EXPECT_THAT(errors, ElementsAre(Pair("guest", HasSubstr("tensor 'a' of table 't' has shape [3]"))));
}

TEST(Loading, PassesToAnotherWorkerIfTheLoaderIsLost) {
  for (std::uint64_t seed = 0; seed < 20; ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    const auto errors = world.run(job_of(3, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Adam{}, seed % 2 == 0 ? bsp() : allreduce());
      Snapshot snapshot = co_await worker.snapshot();
      for (auto& [name, tensor] : snapshot.tables.at("t").tensors) std::ranges::fill(tensor.weights, 7.0F);
      if (worker.rank() == 0) world.schedule("", 2ms * seed, [&] { world.kill("worker 0"); });
      co_await worker.load(snapshot);
      EXPECT_THAT(weights_of(table), Each(Each(7.0F)));
    });
    EXPECT_THAT(errors, Each(Key("worker 0")));
  }
}

TEST(BrokenRing, IsFormedAgainAtACutWithAnyNumberOfTables) {
  Simulation world(0);
  const auto errors = world.run(job_of(3), [&](Worker& worker) -> awaitable<void> {
    const Table first = co_await worker.dense("t", toy_tensors, Add{}, allreduce());
    fill_gradient(first, 1);
    co_await first.push_pull(1);
    if (worker.rank() == 1) co_return;
    const Table second = co_await worker.dense("u", toy_tensors, Add{}, allreduce());
    fill_gradient(second, 1);
    co_await second.push_pull(1);
    EXPECT_THAT(weights_of(first), Each(Each(3.0F)));
    EXPECT_THAT(weights_of(second), Each(Each(2.0F)));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(BrokenRing, WithASecondTableInAStepFailsByName) {
  Simulation world(0);
  auto errors = world.run(job_of(3), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, allreduce());
    const Table other = co_await worker.dense("u", toy_tensors, Add{}, bsp());
    co_await world.sleep(100ms);
    if (worker.rank() == 1) world.kill("worker 1");
    Step step = other.begin(1);
    co_await table.push_pull(1);
    co_await step.finish();
  });
  EXPECT_THAT(errors, Contains(Pair("the coordinator", HasSubstr("several tables were in a step"))));
}

}  // namespace
}  // namespace paceline::test
