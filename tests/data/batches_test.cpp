#include "data/batches.hpp"

#include <map>

#include <gmock/gmock.h>

namespace paceline::data {
namespace {

using Image = std::array<int, 4>;

// How often each image comes of 1,800 copies of a 2×2 one, whose second channel is ten times its first.
std::map<Image, int> outcomes(Augmentation augmentation) {
  const Dataset dataset{.train = {{1, 10, 2, 20, 3, 30, 4, 40}, {7}}, .height = 2, .width = 2, .channels = 2};
  Sampler sampler({0, 0, 0, 0, 0}, 0, 0);
  std::map<Image, int> counts;
  for (int batch = 0; batch < 900; ++batch) {
    std::array<std::uint8_t, 16> pixels{};
    std::array<std::uint32_t, 2> labels{};
    gather(dataset, dataset.train, sampler.next(2), augmentation, pixels, labels);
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

}  // namespace
}  // namespace paceline::data
