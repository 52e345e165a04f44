// The guarantees of docs/develop/architecture.md, on whole jobs in seeded virtual time. Zero copy is in
// tests/processes.

#include <limits>

#include "runtime/wire/layout.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;
using testing::IsEmpty;

Layout toy_layout(std::uint32_t shards) {
  TableSpec spec{.chunk_bytes = 4096};
  for (const auto& tensor : toy_tensors) spec.tensors.push_back({tensor.name, tensor.shape});
  std::ranges::sort(spec.tensors, pushed_before);
  return {spec, shards};
}

// Every push adds 1 everywhere, so a chunk that is one version has one value.
void expect_untorn(const Table& table, const Layout& layout) {
  const float* arena = table.weights(toy_tensors.size() - 1).data();
  for (const Chunk& chunk : layout.chunks) {
    for (const Segment& segment : chunk.segments) {
      const std::span values(arena + chunk.offset + segment.offset, segment.count);
      ASSERT_EQ(std::ranges::count(values, arena[chunk.offset]), std::ssize(values));
    }
  }
}

TEST(WholeChunksOnce, NoChunkIsTornLostOrAppliedTwice) {
  for (std::uint64_t seed = 0; seed < 10; ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    const auto layout = toy_layout(2);
    const auto work = [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      fill_gradient(table, 1);
      for (int step = 0; step < 15; ++step) {
        co_await table.push_pull(1);
        expect_untorn(table, layout);
      }
      co_await worker.cut();
      EXPECT_THAT(weights_of(table), Each(Each(60.0F)));
    };
    EXPECT_THAT(world.run(job_of(4, 2), work), IsEmpty());
  }
}

TEST(WholeChunksOnce, WeightsChangeOnlyOnceTheirTensorIsReady) {
  Simulation world(1);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
    fill_gradient(table, 1);
    for (int round = 0; round < 5; ++round) {
      const Weights before = weights_of(table);
      Step step = table.begin(1);
      for (std::size_t tensor = toy_tensors.size(); tensor-- > 0;) {
        co_await world.sleep(50ms);
        EXPECT_EQ(weights_of(table)[tensor], before[tensor]);
        step.ready(tensor);
      }
      EXPECT_GT(table.weights(4)[0], before[4][0]) << "the first chunks did not travel during the pass";
      co_await step.finish();
    }
  };
  EXPECT_THAT(world.run(job_of(3), work), IsEmpty());
}

TEST(WholeChunksOnce, AFrozenReaderDoesNotStallAsp) {
  for (std::uint64_t seed = 0; seed < 5; ++seed) {
    Simulation world(seed);
    const auto layout = toy_layout(1);
    const auto work = [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      fill_gradient(table, 1);
      const auto start = world.elapsed();
      if (worker.rank() == 0) {
        Step step = table.begin(1);
        auto finished = step.finish();
        world.freeze("worker 0", 8s);  // Its pushes leave, and the replies stay pinned on the shard.
        co_await std::move(finished);
        EXPECT_GE(world.elapsed() - start, 8s);
        EXPECT_LT(table.weights(4)[0], 100) << "it got the version from after the others' 100 pushes, not its own";
        expect_untorn(table, layout);
      } else {
        for (int step = 0; step < 50; ++step) co_await table.push_pull(1);
        EXPECT_LT(world.elapsed() - start, 2s);
      }
      co_await worker.cut();
      EXPECT_THAT(weights_of(table), Each(Each(101.0F)));
    };
    EXPECT_THAT(world.run(job_of(3), work), IsEmpty());
  }
}

Weights bsp_weights(std::uint64_t seed, const Options& options, Rule rule) {
  Simulation world(seed);
  std::vector<Weights> results;
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, rule, bsp());
    co_await train_toy(table, worker.rank(), 6);
    results.push_back(weights_of(table));
  };
  EXPECT_THAT(world.run(options, work), IsEmpty());
  EXPECT_THAT(results, Each(results.at(0)));
  return results.at(0);
}

TEST(BspIsExact, TheBitsDependOnNeitherTimingNorShardsNorWindow) {
  for (const Rule rule : {Rule(Sgd{.lr = 0.1F, .momentum = 0.9F}), Rule(AdamW{.lr = 0.01F})}) {
    const Weights expected = bsp_weights(0, {.workers = 3}, rule);
    for (std::uint64_t seed = 1; seed <= 3; ++seed) {
      EXPECT_TRUE(bsp_weights(seed, job_of(3, 1), rule) == expected) << seed;
      EXPECT_TRUE(bsp_weights(seed, job_of(3, 3), rule) == expected) << seed;
      EXPECT_TRUE(bsp_weights(seed, job_of(3, 2, 1), rule) == expected) << seed;
    }
  }
}

TEST(BspIsExact, ARoundIsOneStepOnTheMeanWeightedBySamples) {
  const auto got = bsp_weights(0, job_of(3, 2), Sgd{.lr = 0.1F, .momentum = 0.9F})[1];
  for (std::size_t at = 0; at < got.size(); ++at) {
    double weight = 0;
    double momentum = 0;
    for (std::uint64_t clock = 0; clock < 6; ++clock) {
      momentum *= 0.9;
      for (std::uint32_t rank = 0; rank < 3; ++rank) {
        momentum += toy_gradient(static_cast<float>(weight), rank, clock, at) * (10.0 + rank) / 33;
      }
      weight -= 0.1 * momentum;
    }
    ASSERT_NEAR(got[at], weight, 1e-5) << at;
  }
}

// Worker w's update at clock c adds 1 to element [w][c] of every tensor, so a read shows just what it holds.
struct StampedJob {
  static constexpr std::size_t clocks = 64;

  awaitable<void> work(Worker& worker) {
    std::vector<TensorSpec> tensors;
    for (const char* name : {"a", "b", "c"}) tensors.push_back({name, {1024}});
    const Table table = co_await worker.dense("t", tensors, Add{}, ssp(bound));
    const auto rank = worker.rank();
    const auto pace = world.random_duration(20ms);
    const auto steps = 4 + world.random() % 16;
    for (std::uint64_t step = 0; step < steps; ++step) {
      co_await world.sleep(world.random_duration(pace));
      for (std::size_t tensor = 0; tensor < 3; ++tensor) {
        std::ranges::fill(table.gradient(tensor), 0.0F);
        table.gradient(tensor)[rank * clocks + table.clock()] = 1;
      }
      pushed[rank].insert(table.clock());
      const auto choice = world.random() % 8;
      auto operation = choice < 5 ? table.push_pull(1) : table.push(1);
      co_await std::move(operation);
      if (choice < 5) note_read(table, rank);
      if (choice >= 4 && choice < 7) {
        co_await world.sleep(world.random_duration(pace));
        co_await table.pull();
        note_read(table, rank);
      }
      if (step % 8 == 7) co_await worker.cut();
    }
  }

  void note_read(const Table& table, std::uint32_t rank) {
    for (std::size_t tensor = 0; tensor < 3; ++tensor) {
      reads.push_back({rank, table.clock(), {table.weights(tensor).begin(), table.weights(tensor).end()}});
    }
  }

  // Checked at the end, against all that was ever pushed. Returns whether any read was as stale as it may be.
  [[nodiscard]] bool check_reads() const {
    bool tight = false;
    for (const auto& [reader, clock, values] : reads) {
      for (const auto& [writer, stamps] : pushed) {
        for (const auto stamp : stamps) {
          const float held = values[writer * clocks + stamp];
          const bool must = writer == reader ? stamp < clock : stamp + bound + 1 <= clock;
          const bool may = writer == reader ? stamp < clock : stamp + 1 <= clock + bound;
          EXPECT_TRUE((held == 1 && may) || (held == 0 && !must))
              << "worker " << reader << " at clock " << clock << " holds " << held << " of " << writer << "@" << stamp;
          tight |= held == 0 && stamp + bound == clock && writer != reader;
        }
      }
    }
    return tight;
  }

  struct Read {
    std::uint32_t reader;
    std::uint64_t clock;
    std::vector<float> values;
  };
  Simulation world;
  std::uint32_t bound;
  std::map<std::uint32_t, std::set<std::uint64_t>> pushed;
  std::vector<Read> reads;
};

TEST(SspKeepsItsBound, ThroughPushesPullsCutsAndLeavers) {
  int tight_runs = 0;
  for (std::uint32_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    StampedJob job{.world = Simulation(seed), .bound = seed % 4};
    const auto work = [&](Worker& worker) { return job.work(worker); };
    EXPECT_THAT(job.world.run(job_of(2 + seed % 3, 1 + seed % 2, seed % 5), work), IsEmpty());
    tight_runs += job.check_reads() && job.bound > 0 ? 1 : 0;
  }
  EXPECT_GT(tight_runs, 20) << "the bound was seldom reached, so it was hardly tested";
}

TEST(OnePlanSuitsEveryMode, TheRateAndTheScheduleCountAllWorkers) {
  for (const auto mode : mode_names()) {
    Simulation world(3);
    const auto work = [&](Worker& worker) -> awaitable<void> {
      const Schedule schedule{.kind = Schedule::Kind::cosine, .total_samples = 3200};
      const Table table =
          co_await worker.dense("t", toy_tensors, Sgd{.lr = 0.1F}, mode_preset(mode, {.staleness = 2}), schedule);
      fill_gradient(table, 1);
      while (table.samples() < 3200) {
        co_await world.sleep(worker.rank() == 0 ? 60ms : 20ms);
        co_await table.push_pull(8);
      }
      const Snapshot snapshot = co_await worker.snapshot();
      // Under gossip, the count takes two more rounds to reach all four.
      EXPECT_LT(table.samples(), 3200U + (mode == "gossip" ? 4 : 2) * 32) << mode;
      // 100 rounds of the global batch at a mean rate of 0.05. Where late pushes are dropped, each update is a round.
      const auto rounds = drops_late(mode) ? snapshot.tables.at("t").tensors.at("a").steps : 100;
      EXPECT_THAT(table.weights(0), Each(FloatNear(-0.0505F * static_cast<float>(rounds), 0.15F))) << mode;
    };
    EXPECT_THAT(world.run(job_of(4), work), IsEmpty());
  }
}

TEST(NoBadNumberIsStored, ABadChunkIsDroppedAndItsSenderNamed) {
  using Limits = std::numeric_limits<float>;
  for (const float bad : {Limits::quiet_NaN(), -Limits::infinity(), Limits::max()}) {
    for (const auto mode : mode_names()) {
      Simulation world(4);
      const auto work = [&](Worker& worker) -> awaitable<void> {
        const Table table = co_await worker.dense("t", toy_tensors, Adam{}, mode_preset(mode, {.staleness = 1}));
        fill_gradient(table, 1);
        if (worker.rank() == 1) table.gradient(1)[1234] = bad;
        const StepResult result = co_await table.push_pull(1);
        // An overflow has no single sender, so under BSP it costs the whole round of that chunk.
        const bool shares_blame = std::isfinite(bad) && mode_preset(mode, {.staleness = 1}).in_rounds;
        EXPECT_EQ(result.chunks_refused, worker.rank() == 1 || shares_blame ? 1U : 0U) << mode << " " << bad;
        const Snapshot snapshot = co_await worker.snapshot();
        const TensorState& tensor = snapshot.tables.at("t").tensors.at("b");
        const auto is_finite = testing::Truly([](float value) { return std::isfinite(value); });
        EXPECT_THAT(tensor.weights, Each(is_finite));
        for (const auto& [name, values] : tensor.slots) EXPECT_THAT(values, Each(is_finite)) << name;
        EXPECT_EQ(tensor.weights[1234] < 0, !shares_blame) << "the good push was lost";
      };
      EXPECT_THAT(world.run(job_of(2), work), IsEmpty());
      // On a ring, a sum that overflows is found by the chunk's owner, who cannot tell whose part did it.
      const bool names_sender = !std::isfinite(bad) || mode != "allreduce";
      EXPECT_THAT(world.warnings,
                  testing::Contains(HasSubstr(names_sender ? "from worker 1 at clock 0" : "would overflow")));
    }
  }
}

TEST(UnusedTensors, MoveOnlyIfSomeWorkerUsesThem) {
  Simulation world(5);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{.lr = 1, .momentum = 0.5F}, bsp());
    fill_gradient(table, 1);
    co_await table.push_pull(1);
    table.gradient(0)[0] = std::numeric_limits<float>::quiet_NaN();  // Never read.
    Step step = table.begin(1);
    step.unused(0);
    if (worker.rank() == 0) step.unused(4);
    co_await step.finish();
    EXPECT_THAT(weights_of(table), ElementsAre(Each(-1.0F), Each(-2.5F), IsEmpty(), Each(-2.5F), Each(-2.0F)));
  };
  EXPECT_THAT(world.run(job_of(2), work), IsEmpty());
}

}  // namespace
}  // namespace paceline::test
