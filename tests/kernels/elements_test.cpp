// The arithmetic that a GPU runs, on the host. tests/models has the gradient checks of the loss and of ReLU.

#include "kernels/elements.hpp"

#include <gmock/gmock.h>

#include "kernels/update.hpp"

namespace paceline::kernels {
namespace {

using testing::ElementsAre;
using Values = std::vector<float>;

TEST(Elements, EachValueOfASampleHasItsOwnFactorAndShift) {
  const Values values{1, 2, 3, 4};
  const Values factors{2, 10};
  const Values shifts{1, -5};
  Values inputs(4);
  const Normalise<float> normalise{values.data(), inputs.data(), factors.data(), shifts.data(), 2};
  run_on_host(4, normalise);
  EXPECT_THAT(inputs, ElementsAre(1, 25, 5, 45));
  inputs.assign(4, 0);
  for (std::size_t thread = 0; thread < 4; ++thread) normalise(thread);
  EXPECT_THAT(inputs, ElementsAre(1, 25, 5, 45));
}

TEST(Elements, AWeightScalesASamplesSlopesAndNotItsLoss) {
  const Values logits(4);
  const std::array<std::uint32_t, 2> labels{0, 0};
  const Values weights{2, 0.5F};
  Values slopes(4);
  std::array<SampleScore, 2> scores;
  run_on_host(2, CrossEntropy{logits.data(), labels.data(), slopes.data(), scores.data(), 2, 0.5F, weights.data()});
  EXPECT_THAT(slopes, ElementsAre(-0.5F, 0.5F, -0.125F, 0.125F));
  for (const SampleScore& score : scores) EXPECT_FLOAT_EQ(score.loss, std::log(2.0F));
}

TEST(Elements, CastFillAddAndTranspose) {
  const std::array<std::uint8_t, 12> pixels{0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 254};
  Values values(12);
  const Values halves(3, 0.5F);
  const Values ones(3, 1);
  run_on_host(12, Normalise<std::uint8_t>{pixels.data(), values.data(), halves.data(), ones.data(), 3});
  EXPECT_THAT(values, ElementsAre(-1, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 126));
  Values turned(12);
  run_on_host(12, Transpose{values.data(), turned.data(), 2, 3});
  EXPECT_THAT(turned, ElementsAre(-1, 2, 0, 3, 1, 4, 5, 8, 6, 9, 7, 126));
  run_on_host(4, Fill{values.data(), 10});
  run_on_host(5, AddBias{turned.data(), values.data(), 2});
  values.resize(6);
  EXPECT_THAT(values, ElementsAre(9, 12, 9, 12, 2, 4));
}

TEST(Elements, ReluLetsNaNThroughAndJoinsTwoReaders) {
  const Values input{-1, 2, NAN, 1};
  const Values addend{3, -5, 0, 0};
  Values output(4);
  run_on_host(4, Relu{input.data(), addend.data(), output.data()});
  EXPECT_THAT(output, ElementsAre(2, 0, testing::IsNan(), 1));
  Values slopes(2);
  run_on_host(2, ReluSlopes{output.data(), input.data(), addend.data(), slopes.data()});
  EXPECT_THAT(slopes, ElementsAre(2, 0));
}

// The vector code is checked against PyTorch's formulas in tests/runtime/updater_test.cpp.
template <class Step>
void expect_as_vector_code(Step step, std::size_t slots) {
  constexpr std::size_t count = 37;
  std::array<Values, 4> ours;  // The gradient, the weights and the state.
  for (std::size_t at = 0; at < ours.size() * count; ++at) {
    ours.at(at / count).push_back(static_cast<float>(at * 7 % 23) / 23);
  }
  auto theirs = ours;
  const auto slot = [slots](auto& arrays, std::size_t index) {
    return index < slots ? arrays.at(2 + index).data() : nullptr;
  };
  run_on_host(count, Update<Step>{step, ours[0].data(), ours[1].data(), slot(ours, 0), slot(ours, 1)});
  const std::array terms{Term{theirs[0].data()}};
  update(step, {terms, theirs[1].data(), theirs[1].data(), {slot(theirs, 0), slot(theirs, 1)}, count});
  // An old processor does not fuse a product with its sum.
  for (std::size_t i = 0; i < ours.size(); ++i) {
    EXPECT_THAT(ours.at(i), testing::Pointwise(testing::FloatNear(5e-7F), theirs.at(i)));
  }
}

TEST(Elements, UpdateAsTheVectorCodeDoes) {
  expect_as_vector_code(SgdStep{0.1F, 0, 0.01F}, 0);
  expect_as_vector_code(SgdStep{0.1F, 0.9F, 0.01F, true}, 1);
  expect_as_vector_code(AdamStep{0.1F, 0.1F, 0.01F, 2, 1e-3F, 0.01F, 0.99F}, 2);
  expect_as_vector_code(AdamStep{0.1F, 0.1F, 0.01F, 2, 1e-3F, 0.01F, 0.99F, true}, 2);
  expect_as_vector_code(AdaGradStep{0.1F, 1e-3F, 0.01F}, 1);
}

}  // namespace
}  // namespace paceline::kernels
