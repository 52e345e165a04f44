#include <cmath>
#include <numeric>
#include <random>

#include <gmock/gmock.h>

#include "models/network.hpp"

namespace paceline::models {
namespace {

using Kind = LayerSpec::Kind;
using Values = std::vector<float>;

constexpr std::size_t batch = 3;

// All different, and further from each other and from zero than a nudge, so that no nudge crosses a kink.
Values spaced(std::size_t count, unsigned seed) {
  Values values(count);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = (static_cast<float>(i) + 0.25F) * 2 / static_cast<float>(count) - 1;
  std::ranges::shuffle(values, std::mt19937(seed));
  return values;
}

void expect_slopes(Values& values, const Values& slopes, float nudge, double tolerance,
                   const std::function<double()>& f) {
  for (std::size_t at = 0; at < values.size(); at += 1 + values.size() / 101) {
    const float original = values[at];
    values[at] = original + nudge;
    const double above = f();
    values[at] = original - nudge;
    const double below = f();
    values[at] = original;
    ASSERT_NEAR(slopes[at], (above - below) / (2 * nudge), tolerance) << "at " << at;
  }
}

// The gradient of a fixed weighted sum of the layer's outputs.
void check_layer(const LayerSpec& spec, float nudge) {
  const auto backend = cpu_backend(1);
  Values input = spaced(batch * spec.input.count(), 1);
  Values weight = spaced(spec.weight_count(), 2);
  Values bias = spaced(spec.bias_count(), 3);
  const Values mix = spaced(batch * spec.output.count(), 4);
  Values output(mix.size());
  Values input_slopes(input.size(), NAN);  // Each must be overwritten, not added to.
  Values weight_slopes(weight.size(), NAN);
  Values bias_slopes(bias.size(), NAN);
  Values mean(spec.output.channels);
  Values variance(spec.output.channels);
  const auto layer = backend->make_layer({&spec, 1}, batch,
                                         {input.data(),
                                          output.data(),
                                          input_slopes.data(),
                                          mix.data(),
                                          {weight.data(), weight_slopes.data()},
                                          {bias.data(), bias_slopes.data()},
                                          mean.data(),
                                          variance.data()});
  const auto sum = [&] {
    layer->forward({});
    return std::inner_product(output.begin(), output.end(), mix.begin(), 0.0, std::plus(), std::multiplies<double>());
  };
  (void)sum();
  layer->backward();
  expect_slopes(input, input_slopes, nudge, 1e-3, sum);
  expect_slopes(weight, weight_slopes, nudge, 1e-3, sum);
  expect_slopes(bias, bias_slopes, nudge, 1e-3, sum);
}

TEST(FiniteDifferences, Dense) { check_layer({Kind::dense, {37}, {19}, "fc"}, 0.1F); }
TEST(FiniteDifferences, FirstConvolution) { check_layer({Kind::convolution, {1, 5, 7}, {32, 5, 7}, "conv"}, 0.1F); }
TEST(FiniteDifferences, Convolution) { check_layer({Kind::convolution, {19, 5, 3}, {21, 5, 3}, "conv"}, 0.1F); }
TEST(FiniteDifferences, StridedConvolutionsWithoutBias) {
  for (const std::size_t window : {1, 3})
    check_layer({Kind::convolution, {5, 7, 4}, {6, 4, 2}, "conv", false, window, 2}, 0.1F);
}
TEST(FiniteDifferences, BatchNorm) {
  for (const std::size_t channels : {3, 16})
    check_layer({Kind::batch_norm, {channels, 3, 2}, {channels, 3, 2}, "bn"}, 0.01F);
}
TEST(FiniteDifferences, AveragePool) { check_layer({Kind::average_pool, {3, 5, 7}, {3}}, 0.1F); }
TEST(FiniteDifferences, MaxPool) { check_layer({Kind::max_pool, {3, 5, 7}, {3, 2, 3}}, 1e-3F); }
TEST(FiniteDifferences, Relu) { check_layer({Kind::relu, {37}, {37}}, 1e-3F); }
TEST(FiniteDifferences, Flatten) { check_layer({Kind::flatten, {3, 5, 2}, {30}}, 0.1F); }

Score cross_entropy(const Values& logits, std::span<const std::uint32_t> labels, Values& slopes) {
  std::vector<kernels::SampleScore> samples(labels.size());
  kernels::run_on_host(labels.size(), kernels::CrossEntropy{logits.data(), labels.data(), slopes.data(), samples.data(),
                                                            logits.size() / labels.size(), 1.0F / batch});
  Score score;
  for (const auto& sample : samples) score += {sample.loss, sample.correct, 1};
  return score;
}

TEST(FiniteDifferences, CrossEntropy) {
  const std::array<std::uint32_t, batch> labels{0, 6, 3};
  Values logits = spaced(batch * 7, 1);
  Values slopes(logits.size());
  Values unused(logits.size());
  (void)cross_entropy(logits, labels, slopes);
  expect_slopes(logits, slopes, 0.01F, 1e-4, [&] { return cross_entropy(logits, labels, unused).loss / batch; });
}

TEST(CrossEntropy, TakesLogitsThatWouldOverflow) {
  Values slopes(4);
  const auto score = cross_entropy({1000, 0, 0, 1000}, std::array{0U, 0U}, slopes);
  EXPECT_EQ(score.loss, 1000);
  EXPECT_EQ(score.correct, 1U);
}

TEST(BatchNorm, AveragesTheMeansAndUnbiasedVariancesOfBatchesAndEvaluatesByThem) {
  const auto backend = cpu_backend(1);
  Values input(2);
  Values output(2);
  Values scratch(2);
  const float weight = 2;
  const float bias = 1;
  float mean = 100;
  float variance = 100;
  const LayerMemory memory{
      input.data(), output.data(), scratch.data(), scratch.data(), {&weight, scratch.data()}, {&bias, scratch.data()},
      &mean,        &variance};
  const auto layer = backend->make_layer(Architecture{{Kind::batch_norm, {1}, {1}, "bn"}}, 2, memory);
  const auto pass_on = [&](float first, float second, Pass pass) {
    input = {first, second};
    layer->forward(pass);
  };
  pass_on(0, 2, {.share = 1});
  pass_on(3, 7, {.share = 0.5F});
  pass_on(50, 90, {});
  EXPECT_THAT(output, testing::Pointwise(testing::FloatNear(1e-5F), {-1.0F, 3.0F}));
  EXPECT_EQ(mean, 3);
  EXPECT_EQ(variance, 5);
  pass_on(3, 3 + std::sqrt(5.0F), {.evaluates = true});
  EXPECT_THAT(output, testing::Pointwise(testing::FloatNear(1e-5F), {1.0F, 3.0F}));
}

// A filter's element [out][in][y][x] and a flattened image's [channel][y][x] are where PyTorch has them.
TEST(Layouts, AreThoseOfPyTorch) {
  const auto backend = cpu_backend(1);
  const Values image{1, 10, 2, 20, 3, 30, 4, 40};  // 2×2, with two channels.
  Values output(8);
  Values scratch(18);
  backend->make_layer(Architecture{{Kind::flatten, {2, 2, 2}, {8}}}, 1, {image.data(), output.data()})->forward({});
  EXPECT_THAT(output, testing::ElementsAre(1, 2, 3, 4, 10, 20, 30, 40));

  Values filter(18);
  filter[9 + 3 + 2] = 1;  // The second channel's pixel to the right.
  const float bias = 0.5F;
  output.resize(4);
  const LayerMemory memory{
      image.data(), output.data(), nullptr, scratch.data(), {filter.data(), scratch.data()}, {&bias, scratch.data()}};
  backend->make_layer(Architecture{{Kind::convolution, {2, 2, 2}, {1, 2, 2}, "conv"}}, 1, memory)->forward({});
  EXPECT_THAT(output, testing::ElementsAre(20.5F, 0.5F, 40.5F, 0.5F));
}

Score score_of(Network& network, const Values& inputs, std::span<const std::uint32_t> labels) {
  std::ranges::copy(inputs, network.inputs().begin());
  std::ranges::copy(labels, network.labels().begin());
  network.forward(labels.size());
  return network.score();
}

class WholeNetwork : public testing::TestWithParam<std::string> {
 protected:
  WholeNetwork() {
    std::vector<Binding> bindings(weights.size());
    for (std::size_t i = 0; i < weights.size(); ++i) bindings[i] = {weights[i].data(), gradients[i].data()};
    network = std::make_unique<Network>(architecture, *backend, batch, bindings);
  }
  double loss() { return score_of(*network, inputs, labels).loss / batch; }

  std::unique_ptr<Backend> backend = cpu_backend(1);
  Architecture architecture = reference_network(GetParam(), {2, 9, 5}, 7);
  std::vector<Values> weights = initial_weights(parameters_of(architecture), 1);
  std::vector<Values> gradients = weights;
  Values inputs = spaced(batch * 90, 5);
  std::array<std::uint32_t, batch> labels{1, 6, 0};
  std::unique_ptr<Network> network;
};

TEST_P(WholeNetwork, TheLossChangesAlongEachGradientByItsLength) {
  (void)loss();
  network->backward([](std::size_t) {});
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Values original = weights[i];
    const float length =
        std::sqrt(std::inner_product(gradients[i].begin(), gradients[i].end(), gradients[i].begin(), 0.0F));
    const auto loss_at = [&](float distance) {
      for (std::size_t at = 0; at < original.size(); ++at)
        weights[i][at] = original[at] + distance * gradients[i][at] / length;
      return loss();
    };
    EXPECT_NEAR((loss_at(1e-3F) - loss_at(-1e-3F)) / 2e-3 / length, 1, 0.03) << "parameter " << i;
    (void)loss_at(0);
  }
}

// With more than one thread nothing is fused, and those layers are each checked above.
TEST(FusedLayers, AgreeWithTheSeparateOnesAndLetNaNThrough) {
  constexpr std::size_t samples = 9;  // More than one slice.
  for (const Shape shape : {Shape{1, 28, 28}, Shape{3, 11, 7}}) {
    const auto architecture = reference_network("cnn", shape, 7);
    const auto weights = initial_weights(parameters_of(architecture), 1);
    Values inputs = spaced(samples * shape.count(), 5);
    const std::array<std::uint32_t, samples> labels{1, 6, 0, 2, 3};
    std::array gradients{weights, weights};
    for (const int threads : {2, 1}) {
      const auto backend = cpu_backend(threads);
      ASSERT_EQ(backend->fusable(architecture, false), threads == 1 ? 3U : 1U);
      std::vector<Binding> bindings(weights.size());
      for (std::size_t i = 0; i < weights.size(); ++i)
        bindings[i] = {weights[i].data(), gradients.at(threads - 1)[i].data()};
      Network network(architecture, *backend, samples, bindings);
      for (int pass = 0; pass < 2; ++pass) {
        (void)score_of(network, inputs, labels);
        network.backward([](std::size_t) {});
      }
      if (threads > 1) continue;
      inputs[5] = NAN;
      EXPECT_TRUE(std::isnan(score_of(network, inputs, labels).loss));
    }
    for (std::size_t i = 0; i < weights.size(); ++i) {
      ASSERT_THAT(gradients[0][i], testing::Pointwise(testing::FloatNear(2e-7F), gradients[1][i])) << "parameter " << i;
    }
  }
}

// Once a parameter is ready, the runtime sends its gradient and overwrites its weights.
TEST_P(WholeNetwork, AReadyParameterIsCompleteAndReadNoMore) {
  (void)loss();
  network->backward([](std::size_t) {});
  const auto expected = gradients;
  for (auto& gradient : gradients) std::ranges::fill(gradient, NAN);
  std::vector<std::size_t> order;
  (void)loss();
  network->backward([&](std::size_t i) {
    order.push_back(i);
    EXPECT_TRUE(gradients[i] == expected[i]) << "parameter " << i;
    std::ranges::fill(weights[i], NAN);
  });
  EXPECT_EQ(order.size(), weights.size());
  EXPECT_EQ(order.front(), weights.size() - 2);
}

INSTANTIATE_TEST_SUITE_P(All, WholeNetwork, testing::Values("mlp", "cnn", "resnet20"),
                         [](const auto& named) { return named.param; });

}  // namespace
}  // namespace paceline::models
