#include "kernels/update.hpp"
#include "runtime/client/worker_role.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::IsEmpty;

constexpr std::array all_codecs{Codec::bf16, Codec::fp16, Codec::top_k, Codec::int8, Codec::int4};
// As toy_tensors, with one of several blocks.
const std::vector<TensorSpec> long_tensors{{"a", {3}}, {"b", {171, 103}}, {"c", {0}}, {"d", {}}, {"e", {4501}}};

Consistency compressed(Consistency consistency, Codec codec) {
  consistency.compression = {codec, 0.02};
  return consistency;
}

struct Ending {
  Snapshot snapshot;
  std::array<Weights, 3> weights;
};

// One worker skips some reads, and with an even number of shards all come to a cut now and then.
Ending train_compressed(Options options, Rule rule, Codec codec, const Snapshot* start, int steps) {
  Ending ending;
  const auto errors = Simulation(options.shards).run(options, [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", long_tensors, rule, compressed(bsp(), codec));
    if (start != nullptr) {
      co_await train_toy(table, worker.rank(), 2);  // To be overwritten.
      if (worker.rank() == 1) co_await worker.load(*start);
      if (worker.rank() != 1) co_await worker.cut();
    }
    for (int step = 0; step < steps; ++step) {
      fill_toy_gradient(table, worker.rank());
      if (worker.rank() == 2 && table.clock() % 4 < 2) {
        co_await table.push(12);
        if (table.clock() % 4 == 2) co_await table.pull();
        if (table.clock() % 4 == 2) co_await table.pull();
      } else {
        co_await table.push_pull(10 + worker.rank());
      }
      if (options.shards % 2 == 0 && table.clock() % 4 == 3) co_await worker.snapshot();
    }
    ending.weights[worker.rank()] = weights_of(table);
    ending.snapshot = co_await worker.snapshot();
  });
  EXPECT_THAT(errors, IsEmpty());
  return ending;
}

TEST(Compression, UnderBspAllHoldTheSameWeightsWhateverTheShardsCutsAndResumptions) {
  for (const Codec codec : all_codecs) {
    const Rule rule = Sgd{.lr = 0.1F, .momentum = 0.9F};
    const Ending half = train_compressed(job_of(3, 1), rule, codec, nullptr, 4);
    const Ending resumed = train_compressed(job_of(3, 3), rule, codec, &half.snapshot, 4);
    Options wide = job_of(3, 2);
    wide.chunk_bytes = 1 << 20;
    const Ending whole = train_compressed(wide, rule, codec, nullptr, 8);
    const TensorState& tensor = whole.snapshot.tables.at("t").tensors.at("b");
    EXPECT_THAT(tensor.slots, testing::ElementsAre(testing::Key("momentum_buffer"), testing::Key("pull_residual"),
                                                   testing::Key("residual/0"), testing::Key("residual/1"),
                                                   testing::Key("residual/2")));
    EXPECT_TRUE(resumed.snapshot.tables.at("t").tensors.at("b").slots == tensor.slots);
    for (const Ending* ending : {&resumed, &whole}) {
      for (const Weights& weights : ending->weights) EXPECT_TRUE(weights == whole.weights[0]);
    }
    EXPECT_TRUE(whole.weights[0][1] == tensor.weights);
  }
}

// Small whole numbers add exactly, so the sums can be compared to the bit.
TEST(Compression, TheWeightsAndAllResidualsComeToWhatWasPushed) {
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 3 : 18); ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    std::vector<float> pushed(long_tensors[1].shape[0] * long_tensors[1].shape[1]);
    const auto errors = world.run(job_of(3, 2), [&](Worker& worker) -> awaitable<void> {
      const Codec codec = all_codecs[seed % 3];
      const std::array modes{bsp(), ssp(1), asp()};
      const Table table =
          co_await worker.dense("t", long_tensors, Add{}, compressed(modes[(seed + seed / 3) % 3], codec));
      for (int step = 0; step < 8; ++step) {
        if (step == 4) co_await worker.replan(table, Add{}, compressed(modes[seed / 6 % 3], codec));
        co_await world.sleep(world.random_duration(10ms));
        for (std::size_t at = 0; at < pushed.size(); ++at) {
          pushed[at] += table.gradient(1)[at] = static_cast<float>(world.random() % 20'001) - 10'000;
        }
        const StepResult result = co_await table.push_pull(1);
        EXPECT_LT(result.bytes_pushed, (codec == Codec::top_k ? 0.021 : 0.501) * 4 * (pushed.size() + 4505));
      }
      const Snapshot snapshot = co_await worker.snapshot();
      const TensorState& tensor = snapshot.tables.at("t").tensors.at("b");
      auto sum = tensor.weights;
      for (const auto& [name, values] : tensor.slots) std::ranges::transform(sum, values, sum.begin(), std::plus());
      EXPECT_TRUE(sum == pushed);
      EXPECT_FALSE(tensor.weights == pushed);
    });
    EXPECT_THAT(errors, IsEmpty());
  }
}

TEST(Compression, ResidualsDoNotOutlastTheRule) {
  const auto errors = Simulation(0).run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", long_tensors, Sgd{}, compressed(bsp(), Codec::top_k));
    co_await train_toy(table, 0, 3);
    co_await worker.replan(table, Add{}, compressed(bsp(), Codec::top_k));
    const Weights before = weights_of(table);
    fill_gradient(table, 0);
    co_await table.push_pull(1);
    EXPECT_TRUE(weights_of(table) == before);
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Compression, AStaleReaderCatchesUpEvenIfItWritesToItsWeights) {
  for (const Codec codec : all_codecs) {
    const auto errors = Simulation(0).run(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", long_tensors, Adam{.lr = 0.1F}, compressed(asp(), codec));
      co_await train_toy(table, 0, 5);
      const Weights lagging = weights_of(table);
      for (int read = 0; read < 25; ++read) {
        const_cast<float&>(table.weights(1)[7]) = NAN;
        co_await table.pull();
      }
      const Weights caught_up = weights_of(table);
      co_await worker.cut();
      EXPECT_THAT(caught_up[1], testing::Pointwise(testing::FloatNear(1e-6F), weights_of(table)[1]));
      EXPECT_FALSE(lagging[1] == caught_up[1]);
    });
    EXPECT_THAT(errors, IsEmpty());
  }
}

TEST(Compression, NoValuePoisonsAResidualOrTheWeights) {
  for (const Codec codec : all_codecs) {
    for (const Consistency& mode : {bsp(), asp()}) {
      const auto errors = Simulation(0).run(job_of(1), [&](Worker& worker) -> awaitable<void> {
        const Table table = co_await worker.dense("t", long_tensors, Adam{}, compressed(mode, codec));
        for (const float odd : {1e6F, NAN, INFINITY, -3e38F, 1e29F}) {
          for (const bool is_odd : {true, false}) {
            fill_toy_gradient(table, 0);
            if (is_odd) std::ranges::fill(table.gradient(4), odd);
            const StepResult result = co_await table.push_pull(1);
            EXPECT_EQ(result.chunks_refused > 0, is_odd && odd != 1e6F) << odd;
          }
        }
        const Snapshot snapshot = co_await worker.snapshot();
        const TensorState& tensor = snapshot.tables.at("t").tensors.at("e");
        EXPECT_LT(kernels::peak(tensor.weights), 1);
        for (const auto& [name, values] : tensor.slots) EXPECT_LT(kernels::peak(values), 1e12) << name;
      });
      EXPECT_THAT(errors, IsEmpty());
    }
  }
}

TEST(Compression, BlocksOfZerosAndOfSubnormalNumbersStayFinite) {
  for (const Codec codec : {Codec::int8, Codec::int4}) {
    const auto errors = Simulation(0).run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", long_tensors, Add{}, compressed(bsp(), codec));
      for (int step = 0; step < 3; ++step) {
        fill_gradient(table, 7);
        std::ranges::fill(table.gradient(1).first(4096), 0);
        std::ranges::fill(table.gradient(1).subspan(4096, 4096), 1e-42F);
        const StepResult result = co_await table.push_pull(1);
        EXPECT_EQ(result.chunks_refused, 0U);
        EXPECT_LT(result.bytes_pushed, 4 * (171 * 103 + 4505) / (codec == Codec::int8 ? 3.8 : 7));
      }
      EXPECT_THAT(table.weights(1).first(8192), Each(0.0F));
      EXPECT_THAT(table.weights(1).subspan(8192), Each(testing::FloatNear(42, 0.3F)));
      const Snapshot snapshot = co_await worker.snapshot();
      for (const auto& [name, values] : snapshot.tables.at("t").tensors.at("b").slots)
        EXPECT_LT(kernels::peak(values), 0.3F) << name;
    });
    EXPECT_THAT(errors, IsEmpty());
  }
}

// The backup is sent the workers' codes, so a round costs two pushes, two pulls and those two again.
TEST(Compression, UnderInt4ABackupCostsFewBytesAndTakesOverWithTheSameBits) {
  std::array<Weights, 2> ends;
  for (const bool kills : {false, true}) {
    Simulation world(1);
    const Options options{.workers = 2, .shards = 2};
    auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      const Table table =
          co_await worker.dense("t", long_tensors, Sgd{.lr = 0.1F, .momentum = 0.9F}, compressed(bsp(), Codec::int4));
      co_await train_toy(table, worker.rank(), 2);
      const auto before = world.bytes_carried;
      co_await train_toy(table, worker.rank(), 10);
      EXPECT_LT(world.bytes_carried - before, 10 * 7 * 4 * (171 * 103 + 4505) / 7);
      if (kills && worker.rank() == 0) world.kill("shard 0");
      co_await train_toy(table, worker.rank(), 3);
      ends[kills ? 1 : 0] = weights_of(table);
    });
    errors.erase("shard 0");
    EXPECT_THAT(errors, IsEmpty());
  }
  EXPECT_TRUE(ends[0] == ends[1]);
}

TEST(Compression, InRoundsACutSendsNoWeightsThatTheWorkersHave) {
  Simulation world(0);
  const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", long_tensors, Sgd{.lr = 0.1F}, compressed(bsp(), Codec::int4));
    co_await train_toy(table, worker.rank(), 1);
    const Weights before = weights_of(table);
    const auto carried = world.bytes_carried;
    const_cast<float&>(table.weights(1)[7]) = NAN;
    co_await worker.cut();
    EXPECT_TRUE(weights_of(table) == before);
    co_await train_toy(table, worker.rank(), 1);
    EXPECT_LT(world.bytes_carried - carried, 4 * (171 * 103 + 4505));
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Compression, AMeanKeepsItsRangeAndExactTensorsAndPassesNaNOn) {
  const auto errors = Simulation(0).run(job_of(2), [&](Worker& worker) -> awaitable<void> {
    auto tensors = long_tensors;
    tensors[4].is_exact = true;
    const Table table = co_await worker.dense("t", tensors, Mean{}, compressed(bsp(), Codec::fp16));
    for (const float value : {0x1p20F, 0x1p-40F, NAN, 0x1p40F}) {
      fill_gradient(table, value * static_cast<float>(1 + 2 * worker.rank()));
      std::ranges::fill(table.gradient(4), 0.1F);
      co_await table.push_pull(1);
      EXPECT_THAT(weights_of(table)[1], Each(testing::NanSensitiveFloatEq(2 * value)));
      EXPECT_THAT(weights_of(table)[4], Each(0.1F));
    }
  });
  EXPECT_THAT(errors, IsEmpty());
}

TEST(Compression, AnIndexOutOfRangeEndsOnlyThatLink) {
  Simulation world(0);
  UnwatchedDone transfer;
  std::array<std::uint16_t, 2> value_and_place{0, 5000};
  const auto errors = world.run(job_of(3), [&](Worker& worker) -> awaitable<void> {
    Consistency consistency = bsp();
    consistency.compression = {Codec::top_k, 1e-4};
    const std::vector<TensorSpec> tensors{{"a", {5000}}};
    const Table table = co_await worker.dense("t", tensors, Add{}, consistency);
    if (worker.rank() == 1) {
      const auto& role = WorkerRole::of(worker);
      const ChunkRequest push{
          .operation = Operation::push, .is_coded = 1, .epoch = role->view().epoch, .samples = 1, .used = 1};
      role->shards().front()->link().lend(Header::of(lane_of_table(0), push),
                                          {reinterpret_cast<std::byte*>(&value_and_place), 4}, transfer);
      co_await worker.ended();
    }
    table.gradient(0)[63] = 1;
    co_await table.push_pull(1);
    EXPECT_EQ(table.weights(0)[63], 2);
  });
  EXPECT_THAT(errors, testing::ElementsAre(testing::Pair("worker 1", HasSubstr("compressed chunk that is malformed"))));
}

TEST(Compression, APlanThatNoCodecCanServeIsRefusedWithTheReason) {
  const auto verdict = [](const Consistency& consistency) {
    return error_of([&] { validate(Plan{Sgd{}, consistency}); });
  };
  EXPECT_THAT(verdict(compressed(allreduce(), Codec::bf16)), HasSubstr("bf16 cannot serve a ring"));
  EXPECT_THAT(verdict(compressed(gossip(), Codec::int8)), HasSubstr("int8 cannot serve gossip"));
  EXPECT_THAT(verdict(compressed(mode_preset("k-sync", {.staleness = 0}), Codec::top_k)),
              HasSubstr("top-k cannot serve a quorum that drops"));
  EXPECT_EQ(verdict(compressed(mode_preset("k-async", {.staleness = 0}), Codec::top_k)), "(no error)");
  EXPECT_THAT(verdict({.compression = {Codec::top_k, 0.6}}), HasSubstr("at most 0.5"));
  const auto errors = Simulation(0).run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", long_tensors, Add{}, bsp());
    co_await worker.replan(table, Add{}, compressed(bsp(), Codec::fp16));
  });
  EXPECT_THAT(errors.at("worker 0"), HasSubstr("must keep its compression"));
}

}  // namespace
}  // namespace paceline::test
