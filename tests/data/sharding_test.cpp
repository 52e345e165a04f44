#include <algorithm>
#include <random>
#include <set>

#include <gmock/gmock.h>

#include "data/strata.hpp"
#include "tests/data/made_samples.hpp"
#include "tests/support/property.hpp"

namespace paceline::data {
namespace {

using testing::ElementsAre;

constexpr std::size_t blob_values = 61;

// Sample i lies near the corner i % 4, and has the label i % 2.
Samples blobs(std::size_t count) {
  std::mt19937_64 random(1);
  std::normal_distribution<float> noise(0, 0.05F);
  std::vector<float> values;
  std::vector<std::uint32_t> labels;
  for (std::uint32_t sample = 0; sample < count; ++sample) {
    for (std::size_t at = 0; at < blob_values; ++at) {
      values.push_back((at % 4 == sample % 4 ? 1.0F : 0.0F) + noise(random));
    }
    labels.push_back(sample % 2);
  }
  return samples_of(values, {.channels = blob_values}, labels);
}

std::vector<Part> dealt(std::string_view sharding, const Samples& samples, std::size_t workers, std::uint64_t seed) {
  return deal(find_strata(sharding, samples, measure(samples), 0, seed), workers, seed);
}

TEST(Sharding, DealsEverySampleEvenlyToAnyNumberOfWorkers) {
  test::expect_property([] {
    const auto count = *rc::gen::inRange<std::size_t>(8, 200);
    const auto some = [&] {
      return *rc::gen::container<std::vector<std::uint8_t>>(2 * count, rc::gen::arbitrary<std::uint8_t>());
    };
    const auto labels = *rc::gen::container<std::vector<std::uint32_t>>(count, rc::gen::inRange(0U, 5U));
    const Samples samples = samples_of(some(), {.channels = 2}, labels);
    const auto sharding = *rc::gen::elementOf(std::vector(sharding_names().begin(), sharding_names().end()));
    const auto seed = *rc::gen::arbitrary<std::uint64_t>();
    const Strata strata = find_strata(sharding, samples, measure(samples), 0, seed);
    RC_ASSERT(sharding != "stratified" || strata.of == labels);

    const auto members = grouped(every_sample(count), strata.of);
    for (std::size_t workers = 1; workers <= 8; ++workers) {
      const auto parts = deal(strata, workers, seed);
      const auto [least, most] = std::ranges::minmax(parts, {}, &Part::size);
      RC_ASSERT(!least.empty() && most.size() - least.size() <= 1U);
      std::vector<std::size_t> times(count);
      for (const Part& part : parts) {
        for (const auto sample : part) ++times[sample];
      }
      for (std::uint32_t stratum = 0; stratum < members.size(); ++stratum) {
        const auto size = members[stratum].size();
        const bool is_copied = sharding == "distribution-aware" && size <= workers;
        for (const auto sample : members[stratum]) RC_ASSERT(times[sample] == (is_copied ? workers : 1));
        for (const Part& part : parts) {
          const std::size_t own = std::ranges::count(part, stratum, [&](auto sample) { return strata.of[sample]; });
          RC_ASSERT(is_copied || own - size / workers <= 1U);
        }
      }
    }
  });
}

TEST(Sharding, OneSeedGivesOneSplit) {
  const Samples samples = blobs(100);
  for (const auto sharding : sharding_names()) {
    EXPECT_EQ(dealt(sharding, samples, 2, 7), dealt(sharding, samples, 2, 7));
    const bool has_no_luck = sharding == "contiguous" || sharding == "modulo";
    EXPECT_EQ(dealt(sharding, samples, 2, 7) == dealt(sharding, samples, 2, 8), has_no_luck) << sharding;
  }
}

TEST(Sharding, BlocksAndTurnsKeepTheOrder) {
  EXPECT_THAT(dealt("contiguous", blobs(5), 2, 0), ElementsAre(Part{0, 1, 2}, Part{3, 4}));
  EXPECT_THAT(dealt("modulo", blobs(5), 2, 0), ElementsAre(Part{0, 2, 4}, Part{1, 3}));
}

TEST(Strata, ClusteringFindsWhatTheLabelsHide) {
  const Samples samples = blobs(403);
  const auto normalisation = measure(samples);
  for (const auto& found : {find_strata("distribution-aware", samples, normalisation, 0, 0).of,
                            find_subclasses(samples, normalisation, every_sample(403), 0)}) {
    EXPECT_EQ(std::set(found.begin(), found.end()).size(), 4U);
    for (std::size_t sample = 4; sample < found.size(); ++sample) ASSERT_EQ(found[sample], found[sample % 4]);
  }
}

TEST(Strata, HashingPutsNearSamplesTogether) {
  const Samples samples = blobs(400);
  const auto buckets = find_strata("hashed", samples, measure(samples), 32, 0).of;
  int near = 0;
  int far = 0;
  for (std::size_t sample = 4; sample < buckets.size(); ++sample) {
    near += buckets[sample] == buckets[sample - 4] ? 1 : 0;
    far += buckets[sample] == buckets[sample - 1] ? 1 : 0;
  }
  EXPECT_GT(near, 200);
  EXPECT_LT(far, 40);
}

TEST(Skew, IsBadOnlyBeyondLuck) {
  std::vector<std::uint32_t> labels(1000);
  std::fill(labels.begin() + 500, labels.end(), 1);
  const Skew blocks = skews(deal({Part(1000), Strata::Order::in_blocks}, 2, 0), labels).front();
  EXPECT_NEAR(blocks.distance, 0.5, 1e-9);
  EXPECT_TRUE(blocks.is_bad);
  for (const Skew skew : skews(deal({Part(1000)}, 100, 0), labels)) EXPECT_FALSE(skew.is_bad);
}

}  // namespace
}  // namespace paceline::data
