// Gossip, in seeded virtual time. Under the rule Add, the mean of the replicas is the sum of all pushes.

#include "runtime/consistency/gossip_graph.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/seeds.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::FloatNear;
using testing::IsEmpty;

awaitable<StepResult> push_value(Table table, float value) {
  fill_gradient(table, value);
  return table.push_pull(1);
}

TEST(Gossip, PeersAreMutualAndEveryMemberStartsExchanges) {
  for (std::uint32_t members = 2; members < 70; ++members) {
    for (std::uint32_t place = 0; place < members; ++place) {
      const GossipGraph graph(members, place);
      std::set<std::uint32_t> partners;
      for (std::uint64_t turn = 0; turn < 14; ++turn) {
        if (const auto partner = graph.partner(turn)) partners.insert(*partner);
      }
      ASSERT_TRUE(partners.contains((place + 1) % members) && !partners.contains(place));
      ASSERT_THAT(partners, testing::IsSubsetOf(graph.peers()));
      for (const auto peer : graph.peers()) ASSERT_TRUE(GossipGraph(members, peer).peers().contains(place));
    }
  }
}

TEST(Gossip, WithNoGradientsAllConvergeToTheirExactMeanWithoutACut) {
  for (const std::uint32_t workers : {1, 2, 3, 5, 8}) {
    for (std::uint32_t seed = 0; seed < 4; ++seed) {
      SCOPED_TRACE(testing::Message() << workers << " workers, seed " << seed);
      Simulation world(seed);
      const auto mean = static_cast<float>(workers * (workers + 1) * (2 * workers + 1)) / 6;
      const auto errors = world.run(job_of(workers, 0, seed), [&](Worker& worker) -> awaitable<void> {
        const Table table = co_await worker.dense("t", toy_tensors, Add{}, gossip(seed));
        co_await push_value(table, static_cast<float>((worker.rank() + 1) * (worker.rank() + 1)));
        if (workers > 2) {
          EXPECT_GT(std::abs(table.weights(0)[0] - mean), 0.1);
        }
        for (const auto end = world.elapsed() + 4s; world.elapsed() < end;) {
          co_await world.sleep(seed % 2 == 0 ? 20ms : 5ms + world.random_duration(20ms * worker.rank()));
          const StepResult result = co_await table.push_pull(0);
          EXPECT_FALSE(result.cut_due && world.elapsed() + 1s < end);
        }
        EXPECT_THAT(weights_of(table), Each(Each(FloatNear(mean, 1e-6F * mean))));
        co_await worker.cut();
      });
      EXPECT_THAT(errors, IsEmpty());
    }
  }
}

TEST(Gossip, ACutGivesTheTrueMeanThoughWorkersJoinAndLeave) {
  for (std::uint32_t seed = 0; seed < (PACELINE_SANITIZED ? 6 : 60); ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    const Options options = job_of(3 + seed % 4, seed % 2);
    Options late = options;
    late.rank = Options::next_rank;
    world.add_guest(late, "late", 400ms + world.random_duration(300ms));
    std::uint64_t pushes = 0;
    std::vector<Weights> ends;
    const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, gossip(seed % 3));
      const auto pace = world.random_duration(40ms);
      for (int step = 0; world.elapsed() < 2s; ++step) {
        if (worker.rank() == 1 && step == 15) co_return;
        co_await world.sleep(5ms + world.random_duration(pace));
        if (world.random() % 100 == 0) worker.call_cut();
        ++pushes;
        const StepResult result = co_await push_value(table, 1);
        EXPECT_LE(table.samples(), pushes);
        EXPECT_LE(result.staleness, seed % 3);
        if (result.cut_due) co_await worker.cut("stepping");
      }
      Snapshot snapshot = co_await worker.snapshot();
      while (std::ranges::count(snapshot.workers, "stepping") > 0) snapshot = co_await worker.snapshot();
      EXPECT_EQ(table.samples(), pushes);
      EXPECT_THAT(snapshot.tables.at("t").tensors.at("b").weights, Each(FloatNear(static_cast<float>(pushes), 0.01F)));
      EXPECT_TRUE(snapshot.tables.at("t").tensors.at("b").weights == weights_of(table)[1]);
      ends.push_back(weights_of(table));
    });
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_THAT(world.warnings, IsEmpty());
    EXPECT_EQ(std::ranges::count(ends, ends.at(0)), options.workers);
  }
}

TEST(Gossip, ASnapshotHoldsAllThatTheWorkersGoOnFrom) {
  Snapshot saved;
  std::array<Snapshot, 2> next;
  for (const bool resumes : {false, true}) {
    const auto errors = Simulation(0).run(job_of(3, 0), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Adam{.lr = 0.01F}, gossip());
      if (resumes) co_await worker.load(saved);
      if (!resumes) co_await train_toy(table, worker.rank(), 4 + static_cast<int>(worker.rank()));
      if (!resumes) saved = co_await worker.snapshot();
      if (worker.rank() == 2) co_await train_toy(table, 2, 1);
      next[resumes ? 1 : 0] = co_await worker.snapshot();
    });
    EXPECT_THAT(errors, IsEmpty());
  }
  const auto tensor = [](const Snapshot& snapshot) { return snapshot.tables.at("t").tensors.at("b"); };
  EXPECT_EQ(tensor(saved).steps, 6U);
  EXPECT_EQ(next[1].tables.at("t").samples, 40U + 55 + 72 + 12);
  EXPECT_FALSE(tensor(next[0]).weights == tensor(saved).weights);
  EXPECT_TRUE(tensor(next[0]).weights == tensor(next[1]).weights && tensor(next[0]).slots == tensor(next[1]).slots);
}

// Returns the longest that a step of the others took, beyond its 20 ms of computing. None of them heeds a call for a
// cut.
Duration longest_wait(Simulation& world, Duration slow_step, const std::function<void()>& strike) {
  Duration longest{};
  std::vector<float> ends;
  world.schedule("", 1s, strike);
  auto errors = world.run(job_of(5, 0), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, gossip());
    while (world.elapsed() < 20s) {
      co_await world.sleep(worker.rank() == 0 ? slow_step : 20ms);
      const auto start = world.elapsed();
      co_await push_value(table, worker.rank() > 0 && start < 15s ? static_cast<float>(worker.rank()) / 1024 : 0);
      if (worker.rank() > 0) longest = std::max(longest, world.elapsed() - start);
    }
    if (worker.rank() > 0) ends.push_back(table.weights(1)[0]);
    co_await worker.cut();
  });
  errors.erase("worker 0");
  EXPECT_THAT(errors, IsEmpty());
  EXPECT_THAT(ends, AllOf(testing::SizeIs(4), Each(FloatNear(ends.at(0), 1e-4F))));
  return longest;
}

TEST(Gossip, ASlowWorkerDelaysNobodyAndAFrozenOneOnlyForTwoHeartbeats) {
  Simulation slow(0);
  EXPECT_LT(longest_wait(slow, 3s, [] {}), 20ms);
  Simulation frozen(0);
  EXPECT_LT(longest_wait(frozen, 20ms, [&] { frozen.freeze("worker 0", 1min); }), 2700ms);
}

TEST(Gossip, ADeadWorkerIsRoutedRoundAndTheLogSaysWhatWasLost) {
  Simulation world(0);
  EXPECT_LT(longest_wait(world, 20ms, [&] { world.kill("worker 0"); }), 200ms);
  EXPECT_THAT(world.warnings, testing::Contains(testing::ContainsRegex(
                                                    "without worker 0 and its replica of table 't'. Lost with it are "
                                                    "its steps after [1-9][0-9] samples"))
                                  .Times(1));
}

// A lost replica takes a few steps along. While it is frozen it takes no share of the others' steps, which so count for
// more. The loss of any other process does not move the mean.
TEST(Chaos, GossipOutlivesAnyOneProcessAndEndsWithOneMean) {
  std::size_t evictions = 0;
  const auto count = for_each_seed(PACELINE_SANITIZED ? 15 : 200, [&](auto seed) {
    Simulation world(seed);
    Options options = job_of(3 + seed % 4, seed / 4 % 2 * 2, seed % 3);
    options.timeouts.silence = 1s;
    world.transport = seed % 5 == 0 ? Transport::shm : Transport::tcp;
    const auto rank = static_cast<std::uint32_t>(world.random() % options.workers);
    const std::array<std::string, 3> victims{fmt::format("worker {}", rank), "the coordinator",
                                             options.shards > 0 ? "shard 0" : "worker 0"};
    const auto victim = victims.at(std::max<std::uint64_t>(world.random() % 5, 2) - 2);
    bool is_struck = false;
    std::uint64_t pushes = 0;
    std::vector<Weights> ends;
    auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, gossip(seed % 3));
      if (worker.rank() == rank) {
        world.schedule("", world.random_duration(500ms), [&] {
          seed % 3 == 0 ? world.freeze(victim, 1min) : world.kill(victim);
          is_struck = true;
        });
      }
      while (world.elapsed() < 3s) {
        co_await world.sleep(world.elapsed() < 1s ? 5ms + world.random_duration(20ms) : 300ms);
        if (world.random() % 40 == 0) worker.call_cut();
        pushes += is_struck && victim == fmt::format("worker {}", worker.rank()) ? 0 : 1;
        const StepResult result = co_await push_value(table, 1);
        if (result.cut_due) co_await worker.cut("stepping");
      }
      do {
        co_await worker.cut();
      } while (std::ranges::count(worker.states(), "stepping") > 0);
      const double slack = worker.lost() > 0 ? 4.0 * options.workers : 0.01;
      const double most = static_cast<double>(pushes * options.workers) / (options.workers - worker.lost());
      EXPECT_THAT(table.weights(1),
                  Each(AllOf(testing::Gt(static_cast<double>(pushes) - slack), testing::Lt(most + slack))));
      EXPECT_NEAR(table.samples(), pushes, worker.lost() > 0 ? 6 : 0);
      evictions += ends.empty() ? worker.lost() : 0;
      ends.push_back(weights_of(table));
    });
    errors.erase(victim);
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_EQ(std::ranges::count(ends, ends.at(0)), options.workers - (victim.starts_with("worker") ? 1 : 0));
  });
  EXPECT_GE(evictions, count / 3);
}

}  // namespace
}  // namespace paceline::test
