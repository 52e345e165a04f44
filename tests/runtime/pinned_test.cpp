// Results that no change of the control plane may move. A change of the arithmetic may, and then renews the hashes.

#include <xxhash.h>

#include <random>

#include <fmt/format.h>
#include <paceline/paceline.hpp>

#include "runtime/consistency/cluster_model.hpp"
#include "tests/runtime/servers.hpp"
#include "tests/runtime/toy_model.hpp"

namespace paceline::test {
namespace {

struct PinnedJob {
  std::uint32_t workers;
  const char* mode;
  const char* second_mode;
  Codec codec;
  const char* rule;
  std::uint64_t hash;
};

// Stale modes repeat their bits only with one worker.
constexpr std::array pinned_jobs{
    PinnedJob{3, "bsp", "bsp", Codec::none, "sgd", 0x87a1e209de4c312f},
    PinnedJob{3, "bsp", "allreduce", Codec::none, "adam", 0xbdb5c381c54b3b8e},
    PinnedJob{3, "allreduce", "bsp", Codec::none, "adam", 0x00ca219a3d4a5612},
    PinnedJob{4, "allreduce", "allreduce", Codec::none, "sgd", 0x4ede651cbb282bde},
    PinnedJob{3, "bsp", "bsp", Codec::bf16, "adam", 0xc43099f0caa4f580},
    PinnedJob{3, "bsp", "bsp", Codec::fp16, "sgd", 0xe6861e979e9b82f1},
    PinnedJob{2, "bsp", "bsp", Codec::top_k, "adagrad", 0xe22a8b597b8d4fde},
    PinnedJob{1, "bsp", "asp", Codec::none, "adam", 0xa5019050651b7e2a},
    PinnedJob{1, "ssp", "bsp", Codec::none, "sgd", 0x3652c4994be804c7},
    PinnedJob{1, "asp", "allreduce", Codec::none, "adam", 0xb81e5562e082210a},
    PinnedJob{1, "dssp", "k-async", Codec::bf16, "adagrad", 0x1d1fe5eb5e89d218},
    PinnedJob{1, "k-async", "k-batch-sync", Codec::none, "sgd", 0x555adf03acb799e9},
    PinnedJob{1, "bsp", "ssp", Codec::top_k, "adam", 0x064dffd9168c1265},
};

Rule rule_called(std::string_view name) {
  if (name == "sgd") return Sgd{.lr = 0.1F, .momentum = 0.9F};
  return name == "adam" ? Rule(AdamW{.lr = 0.01F}) : Rule(AdaGrad{.initial_accumulator_value = 0.1F});
}

std::uint64_t hash_of(const Snapshot& snapshot) {
  std::uint64_t hash = 0;
  const auto add = [&](const auto& values) {
    if (!values.empty()) hash = ::XXH3_64bits_withSeed(values.data(), values.size() * sizeof values[0], hash);
  };
  const TableState& table = snapshot.tables.at("dense");
  for (const auto& [name, tensor] : table.tensors) {
    add(tensor.weights);
    for (const auto& [slot, values] : tensor.slots) add(values);
    add(std::array{tensor.steps});
  }
  const SparseState& rows = snapshot.sparse_tables.at("sparse");
  add(rows.keys);
  add(rows.floats);
  for (const auto& [slot, values] : rows.slots) add(values);
  add(rows.steps);
  add(std::array{table.clock, table.samples, rows.clock, rows.samples});
  return hash;
}

std::uint64_t hash_after_training(const PinnedJob& job, const Options& options) {
  const auto consistency = [&](const char* mode) {
    Consistency result = mode_preset(mode, {.quorum = 1});
    result.compression = {job.codec, 0.1};
    return result;
  };
  const Rule rule = rule_called(job.rule);
  blocking::Worker worker(options);
  auto table = worker.dense("dense", toy_tensors, rule, consistency(job.mode));
  auto rows = worker.sparse("sparse", {.width = 3, .initial = {.spread = 1, .seed = 5}}, rule, bsp());
  const auto train = [&] {
    for (int step = 0; step < 4; ++step) {
      fill_toy_gradient(table, options.rank);
      table.push_pull(10 + options.rank);
      const RowKey key = table.clock() % 5 * 1000 + options.rank % 2;
      rows.inc_rows({&key, 1}, rows.read_row(key));
      rows.clock(1 + options.rank);
    }
  };
  train();
  Snapshot earlier = worker.snapshot();
  train();
  worker.load(std::move(earlier));
  train();
  worker.replan(table, rule, consistency(job.second_mode));
  train();
  const auto hash = hash_of(worker.snapshot());
  worker.leave();
  return hash;
}

// Other processors round the same formulas differently.
bool rounds_as_pinned() {
#if defined(__x86_64__) && !defined(__FMA__)
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
  return false;
#endif
}

TEST(Pinned, FinalWeightsOnEveryTransportAndShardCount) {
  if (!rounds_as_pinned()) GTEST_SKIP() << "the hashes are those of x86-64 with AVX2";
  for (const PinnedJob& job : pinned_jobs) {
    for (const auto transport : {Transport::tcp, Transport::automatic}) {
      for (const std::uint32_t shards : {1, 2, 3}) {
        Options wanted = job_of(job.workers, shards);
        wanted.transport = transport;
        const Servers servers(wanted);
        std::vector<std::future<std::uint64_t>> hashes;
        for (Options options = servers.options; options.rank < job.workers; ++options.rank) {
          hashes.push_back(std::async(std::launch::async, hash_after_training, job, options));
        }
        for (auto& hash : hashes) {
          EXPECT_EQ(fmt::format("{:#018x}", hash.get()), fmt::format("{:#018x}", job.hash))
              << "job " << &job - pinned_jobs.data() << " over " << to_string(transport) << " on " << shards;
        }
      }
    }
  }
}

TEST(Pinned, ForecastsOfTheSimulatorBySeed) {
  std::string forecasts;
  for (const auto mode : whole_update_modes()) {
    for (const std::uint64_t seed : {1, 2, 3}) {
      const auto draw = [random = std::mt19937_64(seed)](Rank, Clock) mutable {
        return static_cast<double>(1 + random() % 1024) / 1024;
      };
      const Forecast result =
          forecast({8, 2, 0x1p20, 0x1p27, 0x1p-10, 200, false, draw}, mode_preset(mode, {.quorum = 3}));
      forecasts += fmt::format("{} {} {:.6f} {:.6f} {} {} {}\n", mode, seed, result.seconds, result.wait_seconds,
                               result.updates, result.dropped, result.staleness_sum);
    }
  }
  EXPECT_EQ(fmt::format("{:#018x}", ::XXH3_64bits(forecasts.data(), forecasts.size())), "0x2d414699057de1eb")
      << forecasts;
}

}  // namespace
}  // namespace paceline::test
