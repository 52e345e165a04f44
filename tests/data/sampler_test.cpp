#include "data/sampler.hpp"

#include <algorithm>

#include <gmock/gmock.h>

namespace paceline::data {
namespace {

// Of 1,000 samples, the last 100 are stratum 2. Stratum 1 is empty.
std::vector<std::uint32_t> uneven_strata() {
  std::vector<std::uint32_t> strata(900);
  strata.resize(1000, 2);
  return strata;
}

TEST(Sampler, GoesRoundItsPartAgainInANewOrder) {
  const Part part{1, 2, 3, 5, 8, 13, 21, 34, 955};
  for (const auto& strata : {{}, uneven_strata()}) {
    const auto sampler = round_sampler(part, {}, strata);
    Part drawn;
    while (drawn.size() < 18) std::ranges::copy(sampler->next(2).samples, std::back_inserter(drawn));
    const Part first(drawn.begin(), drawn.begin() + 9);
    const Part second(drawn.begin() + 9, drawn.end());
    EXPECT_THAT(first, testing::UnorderedElementsAreArray(part));
    EXPECT_THAT(second, testing::UnorderedElementsAreArray(part));
    EXPECT_NE(first, second);
  }
}

TEST(Sampler, GoesOnFromACount) {
  const Part part{1, 2, 3, 5, 8, 913, 921};
  for (const auto& strata : {{}, uneven_strata()}) {
    const auto whole = round_sampler(part, {3, 1}, strata);
    for (std::uint64_t drawn = 0; drawn < 30; drawn += 3) {
      const Draw resumed = round_sampler(part, {3, 1, drawn}, strata)->next(3);
      const Draw due = whole->next(3);
      EXPECT_EQ(resumed.samples, due.samples) << drawn;
      EXPECT_EQ(resumed.seed, due.seed) << drawn;
    }
  }
}

TEST(Sampler, ARepresentativeBatchHasItsShareOfEachStratum) {
  const auto sampler = round_sampler(every_sample(1000), {}, uneven_strata());
  for (int batch = 0; batch < 60; ++batch) {
    EXPECT_EQ(std::ranges::count_if(sampler->next(50).samples, [](auto sample) { return sample >= 900; }), 5);
  }
}

TEST(Sampler, ALossAwareOneFavoursHighLossesAndStaysUnbiased) {
  const auto sampler = loss_aware_sampler(every_sample(1000), {}, uneven_strata());
  double hard = 0;
  double weighted_loss = 0;
  constexpr double draws = 2000 * 31;
  for (int batch = 0; batch < 2000; ++batch) {
    const Draw draw = sampler->next(31);
    std::vector<float> losses;
    for (std::size_t at = 0; at < 31; ++at) {
      losses.push_back(draw.samples[at] >= 900 ? 9 : 1);
      hard += draw.samples[at] >= 900 ? 1 : 0;
      weighted_loss += draw.weights[at] * losses.back();
    }
    sampler->note(draw.samples, losses);
  }
  EXPECT_NEAR(hard / draws, 0.3, 0.005);  // Half of 10%, and half of its 50% of the loss.
  EXPECT_NEAR(weighted_loss / draws, 1.8, 0.01);
}

}  // namespace
}  // namespace paceline::data
