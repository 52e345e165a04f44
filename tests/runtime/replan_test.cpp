// A table changes its plan in the middle of a job.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::IsEmpty;
using testing::Pointwise;

// Only the last rank asks; the others come to a plain cut.
awaitable<void> change(Worker& worker, Table table, Rule rule, Consistency consistency, Schedule schedule = {}) {
  if (worker.rank() + 1 == worker.workers()) co_return co_await worker.replan(table, rule, consistency, schedule);
  co_await worker.cut();
}

std::vector<float> train_through(Rule rule, const std::vector<Consistency>& plans) {
  Simulation world(1);
  std::vector<float> result;
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Schedule schedule{.kind = Schedule::Kind::cosine, .total_samples = 600};
    const Table table = co_await worker.dense("t", toy_tensors, rule, plans.front(), schedule);
    for (std::size_t stage = 0; stage < plans.size(); ++stage) {
      if (stage > 0) co_await change(worker, table, rule, plans[stage], schedule);
      co_await train_toy(table, worker.rank(), static_cast<int>(12 / plans.size()));
    }
    EXPECT_EQ(table.clock(), 12U);
    EXPECT_EQ(table.samples(), 12U * 33);
    result = weights_of(table)[1];
  };
  EXPECT_THAT(world.run(job_of(3, 2), work), IsEmpty());
  return result;
}

TEST(Replan, CarriesWeightsStateAndScheduleBetweenRingAndShards) {
  for (const Rule rule : {Rule(Sgd{.lr = 0.1F, .momentum = 0.9F}), Rule(Adam{.lr = 0.01F, .eps = 0.01F})}) {
    const auto expected = train_through(rule, {bsp()});
    EXPECT_EQ(train_through(rule, {bsp(), bsp()}), expected);
    const std::vector plans{allreduce(), bsp(), allreduce(), allreduce(), bsp(), bsp()};
    EXPECT_THAT(train_through(rule, plans), Pointwise(FloatNear(1e-5F), expected));
  }
}

TEST(Replan, GivesEachWorkerTheMomentumAndLaterTakesTheirMeanButDropsAnotherRules) {
  Simulation world(2);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Sgd rule{.momentum = 0.5F};
    const Table table = co_await worker.dense("t", toy_tensors, rule, allreduce());
    const auto slots = [](const Snapshot& snapshot) { return snapshot.tables.at("t").tensors.at("b").slots; };
    fill_gradient(table, 4);
    co_await table.push_pull(1);
    co_await change(worker, table, rule, asp());
    fill_gradient(table, worker.rank() == 0 ? 1 : 9);
    co_await table.push_pull(1);
    Snapshot snapshot = co_await worker.snapshot();
    EXPECT_THAT(slots(snapshot).at("momentum_buffer/0"), Each(3.0F));
    EXPECT_THAT(slots(snapshot).at("momentum_buffer/1"), Each(11.0F));
    co_await change(worker, table, rule, bsp());
    snapshot = co_await worker.snapshot();
    EXPECT_THAT(slots(snapshot).at("momentum_buffer"), Each(7.0F));
    co_await change(worker, table, Sgd{.lr = 0.7F, .momentum = 0.5F}, bsp());
    snapshot = co_await worker.snapshot();
    EXPECT_THAT(slots(snapshot).at("momentum_buffer"), Each(0.0F));
  };
  EXPECT_THAT(world.run(job_of(2), work), IsEmpty());
}

TEST(Replan, GivesEachWorkerAdamsFirstMomentAndKeepsTheSecondShared) {
  Simulation world(2);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Adam rule{.beta1 = 0.5, .beta2 = 0.75};
    const Table table = co_await worker.dense("t", toy_tensors, rule, allreduce());
    fill_gradient(table, 4);
    co_await table.push_pull(1);
    for (const bool singly : {true, false}) {
      co_await change(worker, table, rule, singly ? asp() : bsp());
      const Snapshot snapshot = co_await worker.snapshot();
      const auto& slots = snapshot.tables.at("t").tensors.at("b").slots;
      EXPECT_EQ(slots.size(), singly ? 3U : 2U);
      EXPECT_THAT(slots.at(singly ? "exp_avg/1" : "exp_avg"), Each(2.0F));
      EXPECT_THAT(slots.at("exp_avg_sq"), Each(4.0F));
    }
  };
  EXPECT_THAT(world.run(job_of(2), work), IsEmpty());
}

TEST(Replan, ToShardsThatAreNotThereIsAMistakeThatSpoilsNothing) {
  Simulation world(3);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, allreduce());
    std::string complaint;
    try {
      co_await change(worker, table, Add{}, asp());
    } catch (const Error& error) {
      complaint = error.what();
    }
    EXPECT_THAT(complaint, HasSubstr("needs a shard"));
    co_await table.push_pull(1);
  };
  EXPECT_THAT(world.run(job_of(1, 0), work), IsEmpty());
}

TEST(Replan, GoesOnAtOnceIfAWorkerHasJustLeftTheRing) {
  Simulation world(4);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{.lr = 1, .momentum = 0.5F}, allreduce());
    fill_gradient(table, 1);
    co_await table.push_pull(1);
    if (worker.rank() == 1) co_return;
    co_await change(worker, table, Sgd{.lr = 1, .momentum = 0.5F}, asp());
    EXPECT_THAT(weights_of(table), Each(Each(FloatNear(-1, 1e-6F))));
  };
  EXPECT_THAT(world.run(job_of(6), work), IsEmpty());
  EXPECT_LT(world.ended_at["the coordinator"], 5s);
}

// Every push adds 1 everywhere, so no weight may ever fall.
TEST(Replan, SurvivesDeathsAndJoinsAtAnyMoment) {
  std::size_t lost = 0;
  std::size_t joined = 0;
  for (std::uint32_t seed = 0; seed < (PACELINE_SANITIZED ? 8 : 300) && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Simulation world(seed);
    Options late = job_of(4, 2);
    late.rank = Options::next_rank;
    world.add_guest(late, "late", 200ms + world.random_duration(400ms));
    std::map<std::uint64_t, Weights> by_clock;
    const auto work = [&](Worker& worker) -> awaitable<void> {
      const auto plan_at = [&](std::uint64_t clock) {
        const auto choice = (seed + 1) * (clock / 3 + 7) * 2654435761U >> 8;
        return choice % 3 == 0 ? allreduce()
                               : mode_preset(mode_names()[choice / 3 % mode_names().size()], {.staleness = 1});
      };
      const Consistency first = plan_at(0);
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, first);
      if (worker.rank() < 2)
        world.schedule("", world.random_duration(700ms),
                       [&, rank = worker.rank()] { world.kill(fmt::format("worker {}", rank)); });
      joined += worker.rank() == 4 ? 1 : 0;
      for (Weights before = weights_of(table); table.clock() < 30; before = weights_of(table)) {
        do {
          fill_gradient(table, 1);
          co_await table.push_pull(1);
        } while (table.clock() % 3 != 0);
        const Consistency next = plan_at(table.clock());
        co_await worker.replan(table, Add{}, next);
        EXPECT_THAT(weights_of(table)[1], Pointwise(testing::Ge(), before[1]));
        if (worker.rank() < 2) continue;
        EXPECT_TRUE(by_clock.try_emplace(table.clock(), weights_of(table)).first->second == weights_of(table));
      }
      EXPECT_THAT(table.weights(1), Each(testing::Gt(30)));
      if (worker.rank() == 3) lost += worker.lost();
    };
    auto errors = world.run(job_of(4, 2), work);
    for (const char* name : {"worker 0", "worker 1", "late"}) errors.erase(name);
    EXPECT_THAT(errors, IsEmpty());
  }
  EXPECT_GT(lost, PACELINE_SANITIZED ? 4U : 200U);
  EXPECT_GT(joined, PACELINE_SANITIZED ? 2U : 100U);
}

}  // namespace
}  // namespace paceline::test
