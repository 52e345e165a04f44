#include "data/sharding.hpp"

#include <algorithm>

#include <gmock/gmock.h>

#include "data/batches.hpp"
#include "tests/support/property.hpp"

namespace paceline::test {
namespace {

TEST(Sharding, DealsEverySampleOnceAndEvenly) {
  expect_property([] {
    const auto workers = *rc::gen::inRange<std::size_t>(1, 8);
    const auto count = *rc::gen::inRange<std::size_t>(workers, 200);
    const auto labels = *rc::gen::container<std::vector<std::uint32_t>>(count, rc::gen::inRange(0U, 5U));
    const auto sharding =
        *rc::gen::elementOf(std::vector(data::sharding_names().begin(), data::sharding_names().end()));
    const auto parts = data::deal(labels, sharding, workers, *rc::gen::arbitrary<std::uint64_t>());

    std::vector<int> times_dealt(count);
    for (const auto& part : parts) {
      RC_ASSERT(part.size() - count / workers <= 1U);
      for (const auto sample : part) ++times_dealt[sample];
      for (std::uint32_t label = 0; label < 5 && sharding == "stratified"; ++label) {
        const auto ours = std::ranges::count(part, label, [&](std::uint32_t sample) { return labels[sample]; });
        RC_ASSERT(static_cast<std::size_t>(ours - std::ranges::count(labels, label) / std::ssize(parts)) <= 1U);
      }
    }
    RC_ASSERT(times_dealt == std::vector<int>(count, 1));
  });
}

TEST(Sharding, FollowsTheSeed) {
  const std::vector<std::uint32_t> labels(100);
  for (const auto sharding : data::sharding_names()) {
    EXPECT_EQ(data::deal(labels, sharding, 2, 7), data::deal(labels, sharding, 2, 7));
    EXPECT_NE(data::deal(labels, sharding, 2, 7), data::deal(labels, sharding, 2, 8));
  }
}

TEST(Sampler, GoesRoundItsPartAgainInANewOrder) {
  const data::Part part{1, 2, 3, 5, 8, 13, 21, 34, 55};
  data::Sampler sampler(part, 0, 0);
  data::Part drawn;
  while (drawn.size() < 18) std::ranges::copy(sampler.next(2).samples, std::back_inserter(drawn));
  const data::Part first(drawn.begin(), drawn.begin() + 9);
  const data::Part second(drawn.begin() + 9, drawn.end());
  EXPECT_THAT(first, testing::UnorderedElementsAreArray(part));
  EXPECT_THAT(second, testing::UnorderedElementsAreArray(part));
  EXPECT_NE(first, second);
}

TEST(Sampler, GoesOnFromACount) {
  const data::Part part{1, 2, 3, 5, 8, 13, 21};
  data::Sampler whole(part, 3, 1);
  for (std::uint64_t drawn = 0; drawn < 30; drawn += 3) {
    data::Sampler resumed(part, 3, 1, drawn);
    EXPECT_EQ(resumed.next(3).samples, whole.next(3).samples) << drawn;
    EXPECT_EQ(resumed.last().seed, whole.last().seed) << drawn;
  }
}

}  // namespace
}  // namespace paceline::test
