// One failure at a time, of a shard or the coordinator, at chosen moments.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "runtime/client/worker_role.hpp"
#include "runtime/control/placement.hpp"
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
using testing::Not;
using testing::Pair;
using testing::StartsWith;

using Errors = std::map<std::string, std::string>;

struct AdamRun {
  // Each blow comes some moments after worker 0 has begun a step.
  Errors run(Simulation& world, Consistency consistency, std::map<std::uint64_t, std::function<void()>> blows) {
    return world.run(options, [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, AdamW{.lr = 0.01F}, consistency);
      const auto rows = co_await worker.sparse("rows", {.width = 3, .initial = {.spread = 1}}, AdamW{}, bsp());
      while (table.clock() < 24) {
        if (worker.rank() == 0 && blows.contains(table.clock()))
          world.schedule("", world.random_duration(12ms), blows.at(table.clock()));
        co_await train_toy(table, worker.rank(), 1);
        const RowKey key = table.clock() % 5 * 1000 + worker.rank() % 2;
        const auto row = co_await rows.read_row(key);
        rows.inc_rows({&key, 1}, row);
        co_await rows.clock(1);
        if (table.clock() % 6 == 0) co_await world.sleep(15s);
        if (table.clock() % 4 == 0) co_await worker.cut();
      }
      end = co_await worker.snapshot();
      failovers = worker.failovers();
    });
  }

  Options options = job_of(2, 3);
  Snapshot end;
  Failovers failovers;
};

void expect_same_state(const Snapshot& got, const Snapshot& want) {
  ASSERT_TRUE(got.tables.contains("t"));
  EXPECT_EQ(got.tables.at("t").samples, want.tables.at("t").samples);
  for (const auto& [name, tensor] : want.tables.at("t").tensors) {
    const TensorState& other = got.tables.at("t").tensors.at(name);
    EXPECT_TRUE(other.weights == tensor.weights && other.slots == tensor.slots && other.steps == tensor.steps) << name;
  }
  const SparseState& rows = got.sparse_tables.at("rows");
  const SparseState& wanted = want.sparse_tables.at("rows");
  EXPECT_TRUE(rows.floats == wanted.floats && rows.slots == wanted.slots && rows.steps == wanted.steps);
}

TEST(Failover, ThreeBlowsInARowChangeNoBitOfARound) {
  for (const Codec codec : {Codec::none, Codec::bf16, Codec::top_k}) {
    Consistency consistency = bsp();
    consistency.compression = {codec, 0.1};
    AdamRun undisturbed;
    Simulation calm(0);
    ASSERT_THAT(undisturbed.run(calm, consistency, {}), IsEmpty());
    for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 4 : 30) && !HasFailure(); ++seed) {
      SCOPED_TRACE(fmt::format("codec {}, seed {}", static_cast<int>(codec), seed));
      Simulation world(seed);
      world.starts_spares = true;
      world.transport = seed % 2 == 0 ? Transport::tcp : Transport::shm;
      std::vector<std::string> victims{"the coordinator", "shard 0", "shard 1", "shard 2"};
      std::ranges::shuffle(victims, world.random);
      victims.pop_back();
      const auto blow = [&](std::size_t at) -> std::function<void()> {
        return [&, at] { world.random() % 2 == 0 ? world.kill(victims[at]) : world.freeze(victims[at], 14s); };
      };
      AdamRun struck;
      const auto errors = struck.run(world, consistency, {{3, blow(0)}, {7 + seed % 2, blow(1)}, {15, blow(2)}});
      EXPECT_THAT(errors, Each(Key(testing::AnyOfArray(victims))));
      expect_same_state(struck.end, undisturbed.end);
      EXPECT_EQ(struck.failovers.shards_lost, 3 - std::ranges::count(victims, "the coordinator"));
      EXPECT_GE(struck.failovers.coordinators_lost, std::ranges::count(victims, "the coordinator"));
      EXPECT_GT(struck.failovers.longest_stall_seconds, 0);
    }
  }
}

TEST(Failover, ShardsThatComeAndGoChangeNoBit) {
  AdamRun undisturbed;
  Simulation calm(0);
  undisturbed.run(calm, bsp(), {});
  Simulation world(1);
  AdamRun changed;
  const auto errors = changed.run(world, bsp(),
                                  {{1, [&] { world.add_shard(changed.options, "late shard"); }},
                                   {6, [&] { world.ask_to_leave("shard 0"); }},
                                   {10, [&] { world.ask_to_leave("shard 1"); }},
                                   {18, [&] { world.kill("shard 2"); }}});
  EXPECT_THAT(errors, ElementsAre(Key("shard 2")));
  EXPECT_LT(world.ended_at["shard 1"], world.ended_at["worker 0"] - 15s);
  expect_same_state(changed.end, undisturbed.end);
  EXPECT_EQ(changed.failovers.shards_lost, 1U);
}

// It has reads queued and all its timers overdue.
TEST(Failover, AFrozenProcessThatWakesHarmsNobody) {
  for (const std::string victim : {"shard 1", "the coordinator"}) {
    Simulation world(0);
    const auto errors = world.run(job_of(3, 3), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      if (worker.rank() == 0) world.schedule("", 1s, [&] { world.freeze(victim, 25s); });
      for (int own = 1; own <= 200; ++own) {
        fill_gradient(table, 1);
        co_await table.push(1);
        co_await table.pull_stored();
        EXPECT_GE(std::ranges::min(table.weights(1)), static_cast<float>(own)) << "old weights";
        co_await world.sleep(200ms);
      }
      co_await worker.cut();
      EXPECT_THAT(table.weights(1), Each(600));
      EXPECT_EQ(worker.lost(), 0U);
    });
    EXPECT_THAT(errors, ElementsAre(Pair(victim, StartsWith("evicted: "))));
    EXPECT_EQ(world.outcomes[victim], Error::Outcome::evicted);
  }
}

// The second blow comes before, while or after a new backup is made.
TEST(Failover, AHalfMadeBackupIsNeverPromoted) {
  std::map<bool, int> outcomes;
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 20 : 100); ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    bool has_finished = false;
    const auto errors = world.run(job_of(2, 3), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      if (worker.rank() == 0) {
        world.schedule("", 50ms, [&] { world.kill("shard 0"); });
        world.schedule("", 50ms + world.random_duration(60ms), [&] { world.kill("shard 1"); });
      }
      for (int step = 0; step < 60; ++step) {
        fill_gradient(table, 1);
        co_await table.push(1);
      }
      co_await worker.cut();
      EXPECT_THAT(table.weights(1), Each(120));
      has_finished = true;
    });
    ++outcomes[has_finished];
    if (has_finished) continue;
    EXPECT_THAT(errors.at("worker 0"), HasSubstr("no other process has its part of the tables"));
  }
  EXPECT_EQ(outcomes.size(), 2U);
}

TEST(Failover, WithOneReplicaALostShardEndsTheJobByName) {
  Simulation world(0);
  AdamRun run;
  run.options.replicas = 1;
  const auto errors = run.run(world, bsp(), {{3, [&] { world.kill("shard 1"); }}});
  EXPECT_THAT(errors.at("worker 1"), AllOf(StartsWith("lost shard 1"), HasSubstr("resume from a checkpoint")));
  EXPECT_EQ(world.outcomes["worker 1"], Error::Outcome::resumable);
}

TEST(Failover, AUsersOwnFailureIsNoEvictionWhateverItSays) {
  Simulation world(0);
  world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
    if (worker.rank() == 0) worker.abort("evicted: tenants.csv is unreadable; resume from a checkpoint");
    co_await worker.cut();
  });
  EXPECT_THAT(world.outcomes, AllOf(testing::SizeIs(5), Each(Pair(testing::_, Error::Outcome::failed))));
}

TEST(Failover, AtAnyMomentOfALoadLosesNoneOfIt) {
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 6 : 100); ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    const std::string victim = seed % 2 == 0 ? "shard 1" : "the coordinator";
    const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      Snapshot snapshot = co_await worker.snapshot();
      std::ranges::fill(snapshot.tables.at("t").tensors.at("b").weights, 7.0F);
      if (worker.rank() == 0) {
        world.schedule("", world.random_duration(60ms), [&] { world.kill(victim); });
        co_await worker.cut();
      } else {
        co_await worker.load(std::move(snapshot));
      }
      co_await world.sleep(1s);
      co_await worker.cut();
      EXPECT_THAT(table.weights(1), Each(7));
    });
    EXPECT_THAT(errors, ElementsAre(Key(victim)));
  }
}

TEST(Failover, AtAnyMomentOfAnInstallOfRowsLosesNoneOfThem) {
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 4 : 20); ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    const auto errors = world.run(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
      const auto table = co_await worker.sparse("rows", {.width = 1}, Add{}, bsp());
      Snapshot wanted;
      SparseState& rows = wanted.sparse_tables["rows"] = {.width = 1, .keys = {1, 2, 3, 4, 5, 6}};
      rows.floats.assign(rows.keys.size(), 7);
      const SavedState saved = saved_state_of(wanted);
      world.schedule("", world.random_duration(6ms), [&] { world.kill("shard 1"); });
      co_await WorkerRole::of(worker)->install_rows(saved);
      const Snapshot got = co_await worker.snapshot();
      EXPECT_EQ(got.sparse_tables.at("rows").floats, rows.floats);
    });
    EXPECT_THAT(errors, ElementsAre(Key("shard 1")));
  }
}

TEST(Failover, SharesMoveOnlyWhereTheRowsFitBothBeforeAndAfter) {
  JobState job;
  for (const std::uint32_t shard : {0, 1, 2}) {
    job.shards[shard].is_leaving = shard == 2;
    job.row_usage[shard] = {.primary_bytes = 1000, .used_bytes = 2000, .limit_bytes = 5300};
  }
  EXPECT_TRUE(has_room_to_repartition(job));
  job.row_usage[1].limit_bytes = 5000;
  EXPECT_FALSE(has_room_to_repartition(job));
}

TEST(Failover, ABackupIsSentLittleOfWhatACodecHasMadeLittle) {
  const auto bytes_carried = [](Compression compression, std::uint32_t replicas) {
    Simulation world(0);
    std::uint64_t before = 0;
    world.run({.shards = 2, .replicas = replicas}, [&](Worker& worker) -> awaitable<void> {
      Consistency consistency = asp();
      consistency.compression = compression;
      const std::vector<TensorSpec> tensors{{"w", {1 << 17}}};
      const Table table = co_await worker.dense("t", tensors, Add{}, consistency);
      before = world.bytes_carried;
      for (int step = 0; step < 4; ++step) {
        std::ranges::generate(table.gradient(0), [&] { return static_cast<float>(world.random() % 100000) / 7; });
        co_await table.push(1);
      }
    });
    return static_cast<double>(world.bytes_carried - before);
  };
  // As floats, these would be 3 and about 70.
  EXPECT_LT(bytes_carried({Codec::bf16}, 2) / bytes_carried({Codec::bf16}, 1), 2.2);
  EXPECT_LT(bytes_carried({Codec::top_k, 0.01}, 2) / bytes_carried({Codec::top_k, 0.01}, 1), 3);
}

// With a constant gradient, AdaGrad's accumulator counts the rounds.
Errors lose_from_ring(Simulation& world, std::set<std::uint32_t> ranks, bool dies) {
  Options options = job_of(4, 0);
  return world.run(options, [&](Worker& worker) -> awaitable<void> {
    const std::vector<TensorSpec> tensors{{"w", {20000}}};
    const Table table = co_await worker.dense("t", tensors, AdaGrad{}, allreduce());
    float rounds = 0;
    for (int step = 0; step < 12; ++step) {
      if (step == 5 && ranks.contains(worker.rank())) {
        co_await world.sleep(100ms);
        if (dies) world.kill(fmt::format("worker {}", worker.rank()));
        co_return;
      }
      if (step == 5) co_await world.sleep(200ms);
      std::ranges::fill(table.gradient(0), 1.0F);
      const StepResult result = co_await table.push_pull(1);
      rounds += result.incomplete ? 0 : 1;
    }
    const Snapshot snapshot = co_await worker.snapshot();
    EXPECT_EQ(rounds, 12 - ranks.size());
    EXPECT_THAT(snapshot.tables.at("t").tensors.at("w").slots.at("sum"), Each(testing::FloatNear(rounds, 1e-4F)));
  });
}

TEST(Failover, ARingKeepsItsRulesStateThroughADeathAndThroughLeaves) {
  for (std::uint64_t seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    const auto rank = static_cast<std::uint32_t>(seed % 4);
    Simulation death(seed);
    EXPECT_THAT(lose_from_ring(death, {rank}, true), ElementsAre(Key(fmt::format("worker {}", rank))));
    Simulation leaves(seed);
    EXPECT_THAT(lose_from_ring(leaves, {rank, (rank + 1) % 4}, false), IsEmpty());
  }
}

TEST(Failover, ARingThatLosesBothCopiesFailsByName) {
  Simulation world(0);
  EXPECT_THAT(lose_from_ring(world, {1, 2}, true).at("worker 0"), StartsWith("worker 1 and worker 2 are both gone"));
  EXPECT_EQ(world.outcomes["worker 0"], Error::Outcome::resumable);
}

TEST(Failover, HalfOfThemTakeNoForwardersRefusalForADeath) {
  Simulation world(0);
  world.is_forwarded = true;
  for (const std::string role : {"the coordinator", "shard 0"}) world.colocate(role, "worker 0");
  world.colocate("shard 1", "worker 1");
  const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
    co_await world.sleep(1s);
    world.kill("worker 0");
    co_await train_toy(table, worker.rank(), 3);
    co_await worker.cut();
  });
  EXPECT_THAT(errors, Contains(Pair("worker 1", testing::HasSubstr("to elect another"))));
}

TEST(Failover, HalfOfTheProcessesGoOnOnlyIfTheRestAreDead) {
  for (const bool dies : {false, true}) {
    Simulation world(0);
    for (const std::string role : {"the coordinator", "shard 0"}) world.colocate(role, "worker 0");
    world.colocate("shard 1", "worker 1");
    std::set<std::uint32_t> finishers;
    const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      co_await world.sleep(1s);
      dies ? world.kill("worker 0") : world.cut("worker 0", "worker 1");
      co_await train_toy(table, worker.rank(), 3);
      co_await worker.cut();
      finishers.insert(worker.rank());
    });
    EXPECT_THAT(finishers, ElementsAre(dies ? 1 : 0));
    EXPECT_THAT(errors, Not(Contains(Key(dies ? "worker 1" : "worker 0"))));
  }
}

}  // namespace
}  // namespace paceline::test
