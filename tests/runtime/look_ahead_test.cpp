// What a read is with look-ahead, in whole jobs whose workers push in a seeded order.

#include <cmath>

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using Vector = std::vector<double>;

constexpr std::size_t tensor_floats = 1501;  // In each of two tensors, so that chunks hold parts of both.
constexpr std::size_t turns = 40;
constexpr float strength = 1.5F;
constexpr float step_size = 0.25F;

Consistency ahead(Consistency consistency, std::optional<float> look_ahead = strength) {
  consistency.look_ahead = look_ahead;
  return consistency;
}

Vector read_from(const Table& table) {
  Vector values(table.weights(0).begin(), table.weights(0).end());
  values.insert(values.end(), table.weights(1).begin(), table.weights(1).end());
  return values;
}

auto is_near(const Vector& expected, double tolerance) {
  return testing::Pointwise(testing::DoubleNear(tolerance), expected);
}

// The rule of docs/reference/consistency.md, with the stored weights w and the moving mean m of what a push changes.
struct PlainTable {
  void push(const Table& table, bool uses_second) {
    const double share = std::min(1.0, 4.0 / workers);
    for (std::size_t at = 0; at < 2 * tensor_floats; ++at) {
      const double change = at < tensor_floats || uses_second
                                ? -step_size / workers * table.gradient(at / tensor_floats)[at % tensor_floats]
                                : 0;
      w[at] += change;
      m[at] += share * (change - m[at]);
    }
  }

  [[nodiscard]] Vector read() const {
    Vector values = w;
    for (std::size_t at = 0; at < values.size(); ++at) values[at] += strength * (workers - 1) * m[at];
    return values;
  }

  double workers;
  Vector w = Vector(2 * tensor_floats);
  Vector m = Vector(2 * tensor_floats);
};

awaitable<StepResult> take_turn(const Table& table, PlainTable& plain, std::size_t turn) {
  for (std::size_t at = 0; at < 2 * tensor_floats; ++at) {  // Quarters, which every cast carries whole.
    table.gradient(at / tensor_floats)[at % tensor_floats] = std::round(4 * toy_gradient(0, 0, turn, at)) / 4;
  }
  const bool uses_second = turn % 5 < 3;
  plain.push(table, uses_second);
  Step step = table.begin(1);
  if (!uses_second) step.unused(1);
  co_return co_await step.finish();
}

void expect_predictions(std::uint32_t workers, Consistency consistency, double tolerance) {
  Simulation world(workers);
  std::vector<std::uint64_t> script(turns);
  for (auto& taker : script) taker = world.random() % workers;
  PlainTable plain{static_cast<double>(workers)};
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const std::vector<TensorSpec> tensors{{"a", {tensor_floats}}, {"b", {tensor_floats}}};
    const Table table = co_await worker.dense("t", tensors, Sgd{.lr = step_size}, consistency);
    for (std::size_t turn = 0; turn < turns; ++turn) {
      if (script[turn] != worker.rank()) continue;
      co_await world.sleep(2s + 1s * static_cast<int>(turn) - world.elapsed());
      EXPECT_EQ((co_await take_turn(table, plain, turn)).looked_ahead, workers > 1);
      EXPECT_THAT(read_from(table), is_near(plain.read(), tolerance));
      if (turn % 3 != 0) continue;
      EXPECT_FALSE((co_await table.pull_stored()).looked_ahead);
      EXPECT_THAT(read_from(table), is_near(plain.w, 1e-5));
      co_await table.pull();
      EXPECT_THAT(read_from(table), is_near(plain.read(), tolerance));
    }
    co_await worker.cut();
    EXPECT_THAT(read_from(table), is_near(plain.w, 1e-5));
    EXPECT_FALSE((co_await table.pull()).looked_ahead);
    EXPECT_THAT(read_from(table), is_near(plain.w, 1e-5));
  };
  EXPECT_THAT(world.run(job_of(workers, 2), work), testing::IsEmpty());
}

TEST(LookAhead, AReadIsTheStoredWeightsPlusTheMeanChangeForEachOtherWorkerAndACutReadsThoseAlone) {
  for (const auto workers : {1U, 2U, 7U, 16U}) expect_predictions(workers, ahead(asp()), 1e-5);
  expect_predictions(7, ahead(ssp(turns)), 1e-5);
}

TEST(LookAhead, ACodecCarriesThePredictionAndTheStoredWeightsComeWhole) {
  for (const auto codec : {Codec::bf16, Codec::fp16}) {
    Consistency consistency = ahead(asp());
    consistency.compression.codec = codec;
    expect_predictions(7, consistency, 5e-3);
  }
}

TEST(LookAhead, TheBoundHoldsAndTheStoredWeightsAreReadWithNoWait) {
  Simulation world(1);
  const auto work = [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{.lr = 1}, ahead(ssp(1)));
    fill_gradient(table, 2);
    if (worker.rank() == 1) co_await world.sleep(5s);
    for (int step = 0; step < 2; ++step) co_await table.push(1);
    if (worker.rank() == 1) co_return;
    co_await table.pull_stored();
    EXPECT_LT(world.elapsed(), 5s);
    EXPECT_EQ(table.weights(0)[0], -2);
    EXPECT_LE((co_await table.pull()).staleness, 1U);
    EXPECT_GT(world.elapsed(), 5s);
  };
  EXPECT_THAT(world.run(job_of(2), work), testing::IsEmpty());
}

TEST(LookAhead, AWorkerThatSkipsItAndAPredictionThatWouldOverflowReadTheStoredWeights) {
  for (const bool skips : {false, true}) {
    Simulation world(1);
    const float gradient = skips ? 2 : 3e38F;
    const auto work = [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Sgd{.lr = 1}, ahead(asp()));
      table.skip_look_ahead(skips);
      fill_gradient(table, gradient);
      if (worker.rank() == 0) {
        EXPECT_FALSE((co_await table.push_pull(1)).looked_ahead);
        EXPECT_THAT(table.weights(1), testing::Each(-gradient / 2));
      }
      co_await worker.cut();
    };
    EXPECT_THAT(world.run(job_of(2), work), testing::IsEmpty());
  }
}

TEST(LookAhead, ByDefaultItIsForAdamsSinglePushes) {
  for (const auto mode : mode_names()) {
    const bool is_single = mode == "ssp" || mode == "dssp" || mode == "asp";
    EXPECT_EQ(look_ahead_of({AdamW{}, mode_preset(mode)}), is_single ? 1 : 0) << mode;
    for (const Rule& rule : std::vector<Rule>{Add{}, Sgd{.momentum = 0.9F}, AdaGrad{}, Adam{.beta1 = 0}}) {
      EXPECT_EQ(look_ahead_of({rule, mode_preset(mode)}), 0) << mode;
    }
  }
  EXPECT_EQ(look_ahead_of({Adam{}, ahead(asp(), 0)}), 0);
  EXPECT_EQ(look_ahead_of({Adam{}, ahead(bsp())}), 0);
}

TEST(LookAhead, IsRefusedForCountersAndOutOfRange) {
  const auto refusal = [](Rule rule, Consistency consistency) {
    return error_of([&] { validate(Plan{rule, consistency}); });
  };
  EXPECT_THAT(refusal(Add{}, ahead(asp())), HasSubstr("the rule Add is always read as it is"));
  EXPECT_EQ(refusal(Add{}, ahead(asp(), 0)), "(no error)");
  EXPECT_THAT(refusal(Sgd{}, ahead(mode_preset("k-sync"))), HasSubstr("k-sync drops those"));
  for (const float wrong : {-1.0F, 101.0F, NAN}) {
    EXPECT_THAT(refusal(Sgd{}, ahead(asp(), wrong)), HasSubstr("must be from 0 to 100"));
  }
}

TEST(PushScale, RisesForAdamAloneOverAHundredRounds) {
  const auto scale = [](Rule rule, double rounds) { return push_scale({rule, asp()}, 16, 1, rounds); };
  EXPECT_DOUBLE_EQ(scale(AdamW{}, 0), 1.0 / 16);
  EXPECT_DOUBLE_EQ(scale(Adam{}, 50), 2.5 / 16);
  EXPECT_DOUBLE_EQ(scale(AdamW{}, 1000), 1.0 / 4);
  EXPECT_DOUBLE_EQ(scale(AdaGrad{}, 0), 1.0 / 4);
  EXPECT_DOUBLE_EQ(scale(Sgd{}, 1000), 1.0 / 16);
}

}  // namespace
}  // namespace paceline::test
