// Rounds that are summed on each host before they leave it.

#include <cmath>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "runtime/client/worker_role.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/support/seeds.hpp"

namespace paceline::test {
namespace {

struct HostJob {
  static constexpr std::size_t floats = 20'011;
  static constexpr std::uint64_t steps = 8;

  // `places` has a letter for the machine of each worker.
  HostJob(std::uint64_t seed, std::string_view places, std::uint32_t shards) : world(seed) {
    options.workers = static_cast<std::uint32_t>(places.size());
    options.shards = shards;
    for (std::size_t rank = 0; rank < places.size(); ++rank) {
      world.machines[fmt::format("worker {}", rank)] = world.machines[fmt::format("shard {}", rank)] = places[rank];
    }
  }

  // A worker's own place tells whether it is in a mean, and the others show the order of the sum.
  static float gradient_of(std::uint32_t rank, std::uint64_t step, std::size_t at) {
    if (at % 16 < 8) return at % 16 == rank ? static_cast<float>(step + 1) : 0;
    return std::sin(static_cast<float>(at + 77 * step + 1000 * std::uint64_t{rank}));
  }

  awaitable<Table> declare(Worker& worker) const {
    if (reduces) WorkerRole::of(worker)->reduce_on_host();
    const std::vector<TensorSpec> tensors{{"a", {floats}}, {"b", {7}}};
    co_return co_await worker.dense("t", tensors, Mean{}, consistency);
  }

  // Returns whether a cut is due.
  awaitable<bool> take_step(Table table, std::uint32_t rank, std::uint64_t step) {
    if (before_step) before_step(rank, step);
    for (std::size_t at = 0; at < floats; ++at) table.gradient(0)[at] = gradient_of(rank, step, at);
    std::ranges::fill(table.gradient(1), 1.0F);
    StepResult result;
    do {
      auto round = table.begin(1);
      co_await world.sleep(world.random_duration(5ms));
      if (rank % 2 == 0) round.unused(1);
      result = co_await round.finish();
      redone += result.chunks_dropped > 0 ? 1 : 0;
    } while (result.chunks_dropped > 0);
    means[step][rank] = {table.weights(0).begin(), table.weights(0).end()};
    means[step][rank].push_back(table.weights(1)[6]);
    co_return result.cut_due;
  }

  awaitable<void> work(Worker& worker) {
    const Table table = co_await declare(worker);
    for (std::uint64_t step = 0; step < (worker.rank() == early_rank ? 4 : steps); ++step) {
      co_await take_step(table, worker.rank(), step);
      if (step == 2) co_await worker.cut();
    }
    if (early_rank) co_await worker.cut();
  }

  awaitable<void> work_among_changes(Worker& worker) {
    const Table table = co_await declare(worker);
    while (table.clock() < (worker.rank() == early_rank ? 12 : 40)) {
      co_await world.sleep(100ms);
      const bool is_cut_due = co_await take_step(table, worker.rank(), table.clock());
      if (is_cut_due || table.clock() % 10 == 0) co_await worker.cut();
    }
  }

  std::map<std::string, std::string> run() {
    return world.run(options, [this](Worker& worker) { return work(worker); });
  }

  // All have one mean, and each worker that has it is in every part of it once.
  void expect_true_means(float tolerance = 1e-6F) const {
    for (const auto& [step, of_ranks] : means) {
      const auto& mean = of_ranks.begin()->second;
      for (const auto& [rank, own] : of_ranks) ASSERT_TRUE(own == mean) << "step " << step << ", worker " << rank;
      for (std::size_t start = 0; start + 16 <= floats; start += 16) {
        std::vector<std::uint32_t> present;
        for (std::uint32_t rank = 0; rank < 8; ++rank) {
          if (mean[start + rank] > 0.05F) present.push_back(rank);
        }
        for (const auto& [rank, own] : of_ranks) ASSERT_THAT(present, testing::Contains(rank)) << "step " << step;
        for (std::size_t at = start; at < start + 16; ++at) {
          float total = 0;
          for (const auto rank : present) total += gradient_of(rank, step, at);
          ASSERT_NEAR(mean[at], total / static_cast<float>(present.size()), tolerance) << step << " at " << at;
        }
      }
    }
  }

  Simulation world;
  Options options{.chunk_bytes = 4096};
  Consistency consistency = bsp();
  bool reduces = true;
  std::optional<std::uint32_t> early_rank;
  std::function<void(std::uint32_t, std::uint64_t)> before_step;
  std::map<std::uint64_t, std::map<std::uint32_t, std::vector<float>>> means;
  int redone = 0;
};

TEST(HostReduce, SendsOneCopyFromEachHost) {
  std::array<std::uint64_t, 2> bytes{};
  for (const bool reduces : {false, true}) {
    HostJob job(1, "abababab", 8);  // Each backup is the next shard, and so on the other host.
    job.options.chunk_bytes = 1 << 20;
    job.reduces = reduces;
    job.before_step = [&](std::uint32_t rank, std::uint64_t step) {
      if (rank == 0 && step == 4) job.world.bytes_between_machines = 0;
    };
    EXPECT_THAT(job.run(), testing::IsEmpty());
    job.expect_true_means();
    EXPECT_EQ(job.redone, 0);
    EXPECT_EQ(job.means[7][0].back(), 0.5F);
    bytes[reduces ? 1 : 0] = job.world.bytes_between_machines;
  }
  EXPECT_GT(static_cast<double>(bytes[0]) / static_cast<double>(bytes[1]), 3.5);
}

TEST(HostReduce, LeavesACompressedTableAlone) {
  HostJob single(1, "aabb", 2);
  HostJob asked(1, "aabb", 2);
  single.reduces = false;
  for (HostJob* job : {&single, &asked}) {
    job->consistency.compression = {Codec::top_k, 0.05};
    job->run();
  }
  EXPECT_EQ(asked.means.size(), HostJob::steps);
  EXPECT_TRUE(asked.means == single.means);
}

TEST(HostReduce, GivesTheSameBitsWhateverTheTimingTheChunksAndALostShard) {
  HostJob first(0, "abcacba", 1);
  first.run();
  first.expect_true_means();
  for_each_seed(12, [&](std::uint64_t seed) {
    HostJob job(seed + 1, "abcacba", 2 + seed % 3);
    job.options.chunk_bytes = 4096 << (seed % 4);
    job.world.transport = seed % 2 == 0 ? Transport::tcp : Transport::shm;
    job.before_step = [&](std::uint32_t rank, std::uint64_t step) {
      if (rank == 0 && step == 4)
        job.world.schedule("", job.world.random_duration(20ms), [&] { job.world.kill("shard 1"); });
    };
    EXPECT_THAT(job.run(), testing::ElementsAre(testing::Key("shard 1")));
    EXPECT_TRUE(job.means == first.means);
  });
}

TEST(HostReduce, LosesNoSurvivorsGradientWithAWorker) {
  int redone = 0;
  for_each_seed(30, [&](std::uint64_t seed) {
    HostJob job(seed, "abaabb", 3);
    const auto victim = fmt::format("worker {}", seed % 6);
    if (seed % 6 < 3) job.world.colocate(fmt::format("shard {}", seed % 6), victim);
    const auto blow = [&] { seed % 4 == 0 ? job.world.freeze(victim, 30s) : job.world.kill(victim); };
    job.before_step = [&](std::uint32_t rank, std::uint64_t step) {
      if (rank == 0 && step == 1 + seed % 4) job.world.schedule("", job.world.random_duration(40ms), blow);
    };
    for (const auto& [role, error] : job.run()) EXPECT_EQ(job.world.host_of(role), victim) << error;
    EXPECT_EQ(job.means[HostJob::steps - 1].size(), 5U);
    job.expect_true_means();
    redone += job.redone;
  });
  EXPECT_GT(redone, 0);
}

TEST(HostReduce, GoesOnWhenAWorkerRestsOrALinkOnTheHostIsCut) {
  for_each_seed(12, [](std::uint64_t seed) {
    HostJob job(seed, "aaabb", 2);
    if (seed % 2 == 0) job.early_rank = seed % 5;
    job.before_step = [&](std::uint32_t rank, std::uint64_t step) {
      if (seed % 2 == 1 && rank == 0 && step == 1)
        job.world.schedule("", job.world.random_duration(20ms), [&] { job.world.cut("worker 0", "worker 2"); });
    };
    EXPECT_THAT(job.run(), testing::IsEmpty());
    EXPECT_EQ(job.means[HostJob::steps - 1].size(), job.early_rank ? 4U : 5U);
    job.expect_true_means();
  });
}

TEST(HostReduce, FollowsWorkersAndShardsThatComeAndGo) {
  for_each_seed(6, [](std::uint64_t seed) {
    HostJob job(seed, "aab", 2);
    job.early_rank = seed % 3;
    job.world.machines.insert({{"late a", "a"}, {"late b", "b"}, {"late shard", "b"}});
    Options late = job.options;
    late.rank = Options::next_rank;
    job.world.add_guest(late, "late a", 1s);
    job.world.add_guest(late, "late b", 1s + job.world.random_duration(1s));
    job.world.schedule("", 1500ms, [&] { job.world.add_shard(late, "late shard"); });
    job.world.schedule("", 3s + job.world.random_duration(1s), [&] { job.world.kill("the coordinator"); });
    const auto errors = job.world.run(job.options, [&](Worker& worker) { return job.work_among_changes(worker); });
    EXPECT_THAT(errors, testing::ElementsAre(testing::Key("the coordinator")));
    EXPECT_EQ(job.means.rbegin()->second.size(), 4U);
    job.expect_true_means(1e-5F);
  });
}

}  // namespace
}  // namespace paceline::test
