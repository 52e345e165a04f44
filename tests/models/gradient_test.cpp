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
  const auto backend = open_backend("cpu", 1);
  const auto parameters = parameters_of({spec});
  Values input = spaced(batch * spec.input.count(), 1);
  Values weight = spaced(parameters.empty() ? 0 : parameters[0].count(), 2);
  Values bias = spaced(parameters.empty() ? 0 : parameters[1].count(), 3);
  const Values mix = spaced(batch * spec.output.count(), 4);
  Values output(mix.size());
  Values input_slopes(input.size(), NAN);  // Each must be overwritten, not added to.
  Values weight_slopes(weight.size(), NAN);
  Values bias_slopes(bias.size(), NAN);
  const auto layer = backend->make_layer({&spec, 1}, batch,
                                         {input.data(),
                                          output.data(),
                                          input_slopes.data(),
                                          mix.data(),
                                          {weight.data(), weight_slopes.data()},
                                          {bias.data(), bias_slopes.data()}});
  const auto sum = [&] {
    layer->forward();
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
TEST(FiniteDifferences, MaxPool) { check_layer({Kind::max_pool, {3, 5, 7}, {3, 2, 3}}, 1e-3F); }
TEST(FiniteDifferences, Relu) { check_layer({Kind::relu, {37}, {37}}, 1e-3F); }
TEST(FiniteDifferences, Flatten) { check_layer({Kind::flatten, {3, 5, 2}, {30}}, 0.1F); }

TEST(FiniteDifferences, CrossEntropy) {
  const auto backend = open_backend("cpu", 1);
  const std::array<std::uint32_t, batch> labels{0, 6, 3};
  Values logits = spaced(batch * 7, 1);
  Values slopes(logits.size());
  Values unused(logits.size());
  (void)backend->cross_entropy(logits.data(), 7, labels, slopes.data());
  expect_slopes(logits, slopes, 0.01F, 1e-4,
                [&] { return backend->cross_entropy(logits.data(), 7, labels, unused.data()).loss / batch; });
}

TEST(CrossEntropy, TakesLogitsThatWouldOverflow) {
  const Values logits{1000, 0, 0, 1000};
  Values slopes(4);
  const auto score = open_backend("cpu", 1)->cross_entropy(logits.data(), 2, std::array{0U, 0U}, slopes.data());
  EXPECT_EQ(score.loss, 1000);
  EXPECT_EQ(score.correct, 1U);
}

// A filter's element [out][in][y][x] and a flattened image's [channel][y][x] are where PyTorch has them.
TEST(Layouts, AreThoseOfPyTorch) {
  const auto backend = open_backend("cpu", 1);
  const Values image{1, 10, 2, 20, 3, 30, 4, 40};  // 2×2, with two channels.
  Values output(8);
  Values scratch(18);
  backend->make_layer(Architecture{{Kind::flatten, {2, 2, 2}, {8}}}, 1, {image.data(), output.data()})->forward();
  EXPECT_THAT(output, testing::ElementsAre(1, 2, 3, 4, 10, 20, 30, 40));

  Values filter(18);
  filter[9 + 3 + 2] = 1;  // The second channel's pixel to the right.
  const float bias = 0.5F;
  output.resize(4);
  const LayerMemory memory{
      image.data(), output.data(), nullptr, scratch.data(), {filter.data(), scratch.data()}, {&bias, scratch.data()}};
  backend->make_layer(Architecture{{Kind::convolution, {2, 2, 2}, {1, 2, 2}, "conv"}}, 1, memory)->forward();
  EXPECT_THAT(output, testing::ElementsAre(20.5F, 0.5F, 40.5F, 0.5F));
}

class WholeNetwork : public testing::TestWithParam<std::string> {
 protected:
  WholeNetwork() {
    std::vector<Binding> bindings(weights.size());
    for (std::size_t i = 0; i < weights.size(); ++i) bindings[i] = {weights[i].data(), gradients[i].data()};
    network = std::make_unique<Network>(architecture, *backend, batch, bindings);
  }
  double loss() { return network->forward(inputs, labels).loss / batch; }

  std::unique_ptr<Backend> backend = open_backend("cpu", 1);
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
      const auto backend = open_backend("cpu", threads);
      ASSERT_EQ(backend->fusable(architecture, false), threads == 1 ? 3U : 1U);
      std::vector<Binding> bindings(weights.size());
      for (std::size_t i = 0; i < weights.size(); ++i)
        bindings[i] = {weights[i].data(), gradients.at(threads - 1)[i].data()};
      Network network(architecture, *backend, samples, bindings);
      for (int pass = 0; pass < 2; ++pass) {
        (void)network.forward(inputs, labels);
        network.backward([](std::size_t) {});
      }
      if (threads > 1) continue;
      inputs[5] = NAN;
      EXPECT_TRUE(std::isnan(network.forward(inputs, labels).loss));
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

INSTANTIATE_TEST_SUITE_P(All, WholeNetwork, testing::Values("mlp", "cnn"),
                         [](const auto& named) { return named.param; });

}  // namespace
}  // namespace paceline::models
