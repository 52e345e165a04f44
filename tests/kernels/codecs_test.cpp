#include "kernels/codecs.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include <gmock/gmock.h>
#include <hwy/targets.h>

#include "kernels/update.hpp"

namespace paceline::kernels {
namespace {

// Of all sizes from the subnormal up to `most`, with some zeros and some ties.
std::vector<float> wild_floats(std::mt19937& random, std::size_t count, float most) {
  std::vector<float> values(count);
  const auto depth = 1 + random() % 200;
  const auto zeros = random() % 4;
  for (float& value : values) {
    value = std::ldexp(std::uniform_real_distribution<float>(-most, most)(random), -static_cast<int>(random() % depth));
    if (random() % 3 < zeros) value = zeros == 1 ? std::copysign(most, value) : 0;
  }
  return values;
}

void on_each_instruction_set(const std::function<void(std::mt19937&)>& test) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    std::mt19937 random;
    for (int round = 0; round < 100 && !testing::Test::HasFailure(); ++round) test(random);
  }
  hwy::SetSupportedTargetsForTest(0);
}

template <Half Kind>
void expect_sound_cast(std::mt19937& random) {
  const auto given = wild_floats(random, 1 + random() % 300, std::ldexp(1.0F, static_cast<int>(random() % 240) - 120));
  const float largest = peak(given);
  const auto exponent = fp16_exponent(largest);
  std::array left{given, given};
  std::array sent{given, given};
  std::array codes{std::vector<std::int16_t>(given.size()), std::vector<std::int16_t>(given.size())};
  run_vectors(given.size(), Narrow<Kind>{left[0].data(), codes[0].data(), exponent});
  run_vectors(given.size(), Widen<Kind>{codes[0].data(), sent[0].data(), exponent});
  for (std::size_t at = 0; at < given.size(); ++at) {
    Narrow<Kind>{left[1].data(), codes[1].data(), exponent}(at);
    Widen<Kind>{codes[1].data(), sent[1].data(), exponent}(at);
    const double allowed =
        Kind == Half::bf16 ? std::abs(given[at]) * 0x1p-8 : std::max(std::abs(given[at]) * 0x1p-11, largest * 0x1p-28);
    ASSERT_LE(std::abs(left[0][at]), std::max(allowed, 0x1p-126)) << given[at];
  }
  ASSERT_TRUE(std::tie(left[0], codes[0], sent[0]) == std::tie(left[1], codes[1], sent[1]));
  run_vectors(given.size(), Widen<Kind>{codes[0].data(), left[0].data(), exponent, true});
  ASSERT_EQ(left[0], given);
}

TEST(Codecs, ACastIsNearestLosesNothingAndEqualsItsTwin) {
  on_each_instruction_set(expect_sound_cast<Half::bf16>);
  on_each_instruction_set(expect_sound_cast<Half::fp16>);
}

TEST(Codecs, CodesAreThoseOfTheStandards) {
  const std::vector<float> given{1, -2.5F, 1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F, 0x1p-14F};
  std::vector<std::uint16_t> codes(given.size());
  auto values = given;
  run_vectors(given.size(), Narrow<Half::bf16>{values.data(), reinterpret_cast<std::int16_t*>(codes.data())});
  EXPECT_THAT(codes, testing::ElementsAre(0x3F80, 0xC020, 0x3F80, 0x3F82, 0x3F80, 0x3F80, 0x3880));
  values = given;
  run_vectors(given.size(), Narrow<Half::fp16>{values.data(), reinterpret_cast<std::int16_t*>(codes.data()), 112});
  EXPECT_THAT(codes, testing::ElementsAre(0x3C00, 0xC100, 0x3C04, 0x3C0C, 0x3C00, 0x3C02, 0x0400));
}

template <int Bits>
void expect_sound_integers(std::mt19937& random) {
  auto given = wild_floats(random, 1 + random() % 300, std::ldexp(1.0F, static_cast<int>(random() % 260) - 140));
  if (random() % 4 == 0) std::fill_n(given.begin(), std::min(given.size(), scale_group), 0);
  const auto groups = (given.size() + scale_group - 1) / scale_group;
  std::array left{given, given};
  std::array sent{given, given};
  std::array scales{std::vector<std::uint16_t>(groups), std::vector<std::uint16_t>(groups)};
  std::array codes{std::vector<std::uint8_t>(groups * Bits * 8, 1), std::vector<std::uint8_t>(groups * Bits * 8, 2)};
  run_vectors(Quantise<Bits>{left[0].data(), scales[0].data(), codes[0].data(), given.size()});
  run_vectors(given.size(), Dequantise<Bits>{scales[0].data(), codes[0].data(), sent[0].data()});
  for (std::size_t group = 0; group < groups; ++group)
    Quantise<Bits>{left[1].data(), scales[1].data(), codes[1].data(), given.size()}(group);
  for (std::size_t at = 0; at < given.size(); ++at) {
    Dequantise<Bits>{scales[1].data(), codes[1].data(), sent[1].data()}(at);
    const auto first = at / scale_group * scale_group;
    const double largest = peak(std::span(given).subspan(first, std::min(scale_group, given.size() - first)));
    const double half_step = largest / (Bits == 8 ? 254 : 14) * 1.01;
    ASSERT_LE(std::abs(left[0][at]), largest < 0x1p-100 ? largest : half_step) << given[at];
    ASSERT_TRUE(given[at] != 0 || sent[0][at] == 0);
  }
  ASSERT_TRUE(std::tie(left[0], scales[0], codes[0], sent[0]) == std::tie(left[1], scales[1], codes[1], sent[1]));
  run_vectors(given.size(), Dequantise<Bits>{scales[0].data(), codes[0].data(), left[0].data(), true});
  ASSERT_EQ(left[0], given);
}

TEST(Codecs, IntegersAreNearestLoseNothingAndEqualTheirTwins) {
  on_each_instruction_set(expect_sound_integers<8>);
  on_each_instruction_set(expect_sound_integers<4>);
}

TEST(Codecs, TopKTakesWhatASortWouldAndEqualsItsTwin) {
  on_each_instruction_set([](std::mt19937& random) {
    const auto given = wild_floats(random, 1 + random() % 700, 3);
    const auto wanted = 1 + random() % given.size();
    std::vector<std::uint16_t> sorted(given.size());
    std::iota(sorted.begin(), sorted.end(), 0);
    std::ranges::stable_sort(sorted, std::greater(), [&](std::size_t at) { return std::abs(given[at]); });
    sorted.resize(wanted);
    std::ranges::sort(sorted);
    for (const bool is_twin : {false, true}) {
      auto left = given;
      std::vector<float> taken(wanted);
      std::vector<std::uint16_t> places(wanted);
      const Sift kernel{left.data(), taken.data(), places.data(), given.size(), wanted};
      SiftSpace space(given.size());
      is_twin ? kernel(0) : sift_block(kernel, peak(given), space);
      ASSERT_EQ(places, sorted);
      for (std::size_t at = 0; at < wanted; ++at) left[places[at]] += taken[at];
      ASSERT_EQ(left, given);
    }
  });
}

}  // namespace
}  // namespace paceline::kernels
