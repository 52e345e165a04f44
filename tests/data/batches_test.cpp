#include "data/batches.hpp"

#include <cstring>
#include <map>

#include <gmock/gmock.h>

#include "tests/data/made_samples.hpp"

namespace paceline::data {
namespace {

using Image = std::array<int, 4>;

// How often each image comes of 1,800 copies of a 2×2 one, whose second channel is ten times its first.
std::map<Image, int> outcomes(Augmentation augmentation) {
  const Samples one = samples_of<std::uint8_t>({1, 10, 2, 20, 3, 30, 4, 40}, {2, 2, 2});
  const auto sampler = round_sampler({0, 0, 0, 0, 0}, {});
  std::map<Image, int> counts;
  for (int batch = 0; batch < 900; ++batch) {
    std::array<std::uint8_t, 16> pixels{};
    gather(one, sampler->next(2), augmentation, std::as_writable_bytes(std::span(pixels)));
    for (std::size_t at = 0; at < pixels.size(); at += 2) EXPECT_EQ(pixels[at + 1], 10 * pixels[at]);
    for (const std::size_t at : {0, 8}) ++counts[{pixels[at], pixels[at + 2], pixels[at + 4], pixels[at + 6]}];
  }
  return counts;
}

auto about(Image image, int count) {
  return testing::Pair(image, testing::AllOf(testing::Gt(count * 3 / 4), testing::Lt(count * 5 / 4)));
}

TEST(Augmentation, MirrorsHalf) {
  EXPECT_THAT(outcomes({.flip = true}), testing::ElementsAre(about({1, 2, 3, 4}, 900), about({2, 1, 4, 3}, 900)));
}

TEST(Augmentation, MovesEachWayAlikeAndFillsWithBlack) {
  EXPECT_THAT(outcomes({.crop = 1}), testing::UnorderedElementsAre(
                                         about({0, 0, 0, 1}, 200), about({0, 0, 1, 2}, 200), about({0, 0, 2, 0}, 200),
                                         about({0, 1, 0, 3}, 200), about({1, 2, 3, 4}, 200), about({2, 0, 4, 0}, 200),
                                         about({0, 3, 0, 0}, 200), about({3, 4, 0, 0}, 200), about({4, 0, 0, 0}, 200)));
}

TEST(BatchQueue, GivesWhatItsSamplerDrawsInOrder) {
  const Samples samples = samples_of<float>({0, 10, 20, 30, 40, 50, 60}, {});
  const auto twin = round_sampler(every_sample(7), {3});
  BatchQueue queue(samples, round_sampler(every_sample(7), {3}), 3, {});
  for (int step = 0; step < 2000; ++step) {
    const Part due = twin->next(3).samples;
    ASSERT_EQ(queue.front().draw.samples, due);
    std::array<float, 3> values{};
    std::memcpy(values.data(), queue.front().values.data(), sizeof values);
    ASSERT_THAT(values, testing::ElementsAre(10 * due[0], 10 * due[1], 10 * due[2]));
    queue.pop(values);
  }
}

TEST(Normalisation, HasAMeanAndADeviationForEachChannel) {
  const Normalisation table = measure(samples_of<float>({1e6F, 5, 1e6F + 2, 5}, {.channels = 2}));
  EXPECT_THAT(table.mean, testing::ElementsAre(1e6 + 1, 5));
  EXPECT_THAT(table.deviation, testing::ElementsAre(1, 1));
  const Normalisation image = measure(samples_of<std::uint8_t>({0, 255, 255, 0}, {1, 2, 1}));
  EXPECT_THAT(image.factors(), testing::ElementsAre(2 / 255.0F));
  EXPECT_THAT(image.shifts(), testing::ElementsAre(1));
}

TEST(Normalisation, ManyLargeBytesDoNotOverflowASum) {
  std::vector<std::uint8_t> values(100'000, 255);
  values.front() = 0;
  const Normalisation found = measure(samples_of(values, {}));
  EXPECT_DOUBLE_EQ(found.mean.front(), 254.99745);
  EXPECT_NEAR(found.deviation.front(), 0.806377, 1e-6);
}

}  // namespace
}  // namespace paceline::data
