// Starting, leaving and failing: every role ends, and every error names its cause.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;
using testing::SizeIs;

auto all_say(std::size_t roles, const std::string& words) {
  return AllOf(SizeIs(roles), Each(Pair(testing::_, HasSubstr(words))));
}

awaitable<void> train_briefly(Worker& worker) {
  const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, bsp());
  co_await train_toy(table, worker.rank(), 3);
}

// `strike` hits each role in turn, in mid-run, in a job that needs all its workers and has no backups.
void expect_all_name_the_victim(const std::function<void(Simulation&, const std::string&)>& strike, Duration within) {
  for (const std::string victim : {"worker 1", "shard 1"}) {
    for (std::uint64_t seed = 0; seed < 3; ++seed) {
      SCOPED_TRACE(testing::Message() << victim << ", seed " << seed);
      Simulation world(seed);
      world.schedule("", 1s, [&] { strike(world, victim); });
      Options options = job_of(3, 2);
      options.min_workers = 3;
      options.replicas = 1;
      auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
        const Table table =
            co_await worker.dense("t", toy_tensors, Sgd{}, mode_preset(mode_names()[seed], {.staleness = 2}));
        while (true) {
          co_await table.push_pull(1);
          co_await world.sleep(world.random_duration(200ms));
        }
      });
      errors.erase(victim);
      world.ended_at.erase(victim);
      EXPECT_THAT(errors, all_say(5, "lost " + victim));
      EXPECT_THAT(world.ended_at, Each(Pair(testing::_, testing::Lt(1s + within))));
    }
  }
}

TEST(NothingHangs, AKilledRoleEndsTheJobByName) {
  expect_all_name_the_victim([](Simulation& world, const std::string& host) { world.kill(host); }, 2s);
}

TEST(NothingHangs, AFrozenRoleEndsTheJobByName) {
  expect_all_name_the_victim([](Simulation& world, const std::string& host) { world.freeze(host, 1min); }, 12s);
}

TEST(NothingHangs, TheJoinTimeoutListsWhoIsMissing) {
  Simulation world(0);
  world.leave_out("worker 2");
  world.leave_out("shard 0");
  EXPECT_THAT(world.run(job_of(3, 2), train_briefly), all_say(4, "worker 2, shard 0 did not join within 60 s"));
}

TEST(NothingHangs, AMissingCoordinatorIsNamed) {
  Simulation world(0);
  world.leave_out("the coordinator");
  EXPECT_THAT(world.run(job_of(1), train_briefly), all_say(2, "cannot reach the coordinator (head:1)"));
}

TEST(Patience, ASlowWorkerOrASleepingLaptopFailsNothing) {
  Simulation world(0);
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    if (worker.rank() == 0) {
      co_await world.sleep(30s);
      for (const char* host : {"worker 0", "worker 1", "shard 0", "the coordinator"}) world.freeze(host, 1h);
    }
    co_await train_briefly(worker);
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Patience, AStepThatMakesProgressMayOutlastTheWaitTimeout) {
  Simulation world(0);
  Options options = job_of(2);
  options.timeouts.wait = 20s;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    std::vector<TensorSpec> tensors;
    for (const char* name : {"d", "c", "b", "a"}) tensors.push_back({name, {1024}});
    const Table table = co_await worker.dense("t", tensors, Add{}, bsp());
    Step step = table.begin(1);
    for (std::size_t tensor = 0; tensor < 4 && worker.rank() == 1; ++tensor) {
      co_await world.sleep(15s);
      step.ready(tensor);
    }
    co_await step.finish();
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Leaving, TheMeanIsOverThoseWhoTakePart) {
  Simulation world(0);
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{.lr = 1}, bsp());
    fill_gradient(table, worker.rank() == 0 ? 1.0F : 3.0F);
    co_await table.push_pull(1);
    if (worker.rank() == 0) co_return;
    co_await table.push_pull(1);
    co_await worker.cut();
    EXPECT_THAT(weights_of(table), Each(Each(-5.0F)));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Leaving, ADroppedStepOrWorkerFailsTheJob) {
  for (const bool in_step : {false, true}) {
    Simulation world(0);
    auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Sgd{}, bsp());
      if (worker.rank() == 1) {
        std::optional<Step> step;
        if (in_step) step.emplace(table.begin(1));
        throw Error("the user's own");
      }
      co_await table.push_pull(1);
    });
    errors.erase("worker 1");
    EXPECT_THAT(errors, all_say(3, in_step ? "worker 1 dropped a step" : "worker 1 ended without leaving"));
  }
}

TEST(Strangers, AreTurnedAwayWhileTheJobGoesOn) {
  const std::vector<std::pair<Options, std::string>> guests{{{.job = "other"}, "belongs to another job"},
                                                            {{.rank = 1}, "another process has that rank"},
                                                            {{.rank = 2}, "the job has 2 workers"}};
  for (const auto& [options, reason] : guests) {
    Simulation world(0);
    world.add_guest(options);
    const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
      co_await world.sleep(3s);
      co_await train_briefly(worker);
    });
    EXPECT_THAT(errors, ElementsAre(Pair("guest", HasSubstr(reason))));
  }
}

TEST(Declaring, OrderIsIrrelevantAndAllStartFromRankZero) {
  Simulation world(0);
  const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
    const std::vector<float> small(3, 1.0F + static_cast<float>(worker.rank()));
    const std::vector<float> large(3000, 5.0F + static_cast<float>(worker.rank()));
    std::vector<TensorSpec> tensors(2);
    tensors[worker.rank()] = {"small", {3}, small};
    tensors[1 - worker.rank()] = {"large", {3000}, large};
    const Table table = co_await worker.dense("t", tensors, Add{}, asp());
    EXPECT_THAT(table.weights(worker.rank()), AllOf(SizeIs(3), Each(1.0F)));
    EXPECT_THAT(table.weights(1 - worker.rank()), Each(5.0F));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Declaring, AMismatchNamesTheTensorAndBothWorkers) {
  Simulation world(0);
  const auto errors = world.run(job_of(3), [&](Worker& worker) -> awaitable<void> {
    auto tensors = toy_tensors;
    if (worker.rank() == 2) std::ranges::reverse(tensors[1].shape);
    co_await worker.dense("t", tensors, Add{}, asp());
  });
  EXPECT_THAT(errors, all_say(5,
                              "tensor 'b' of table 't' has shape [71, 53] and depth 0 on worker 0, but has shape "
                              "[53, 71] and depth 0 on worker 2"));
}

TEST(Declaring, TablesMayBeEmptyManyOrOfManyTensors) {
  Simulation world(0);
  const auto errors = world.run(job_of(2, 3, 1), [&](Worker& worker) -> awaitable<void> {
    std::vector<TensorSpec> tensors;
    const Table empty = co_await worker.dense("empty", tensors, Add{}, bsp());
    for (int i = 0; i < 1000; ++i) tensors.push_back({std::to_string(i), {1}});
    const Table many = co_await worker.dense("many", tensors, Add{}, bsp());
    for (std::size_t i = 0; i < 1000; ++i) many.gradient(i)[0] = static_cast<float>(i);
    Step step = many.begin(1);
    co_await empty.push_pull(4);
    co_await step.finish();
    EXPECT_EQ(empty.samples(), 8U);
    for (std::size_t i = 0; i < 1000; ++i) EXPECT_EQ(many.weights(i)[0], static_cast<float>(2 * i));
  });
  EXPECT_THAT(errors, IsEmpty());
}

}  // namespace
}  // namespace paceline::test
