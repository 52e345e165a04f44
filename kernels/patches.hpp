#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

/// The parts of a 3×3 convolution with 2×2 max pooling that oneDNN lacks. Channels vary fastest.
namespace paceline::kernels {

/// The counts that these take must be multiples of this, where they say so.
constexpr std::size_t channel_block = 16;

/// A 3×3 patch starts at `values`, and its rows are `row_floats` apart.
template <class Float>
struct Patch {
  Float* values = nullptr;
  std::size_t row_floats = 0;
};

struct Weighted {
  std::uint32_t offset = 0;
  float weight = 0;
};

/// Two rows of an image, `row_floats` apart, and the `width` pixels that pooling makes of them. `channels` is in whole
/// blocks.
struct PoolingRow {
  std::size_t row_floats = 0;
  std::size_t width = 0;
  std::size_t channels = 0;
};

/// Pools and applies ReLU, letting NaN through. A winner is the pixel, from 0 to 3, or 4 if ReLU stopped it.
void pool(const PoolingRow& row, const float* image, float* pooled, std::uint8_t* winners);
/// Gives each slope to its winner, and 0 to the other pixels.
void unpool(const PoolingRow& row, const float* slopes, const std::uint8_t* winners, float* image_slopes);

/// Writes the places of the values that are not 0, and returns how many. `count` is in whole blocks, and `places` has
/// room for as many.
std::size_t find_nonzero(const float* values, std::size_t count, std::uint32_t* places);

/// Adds to `to` each term's weight times the patch that lies at its offset from `from`. `channels` is in whole blocks.
void add_patches(std::span<const Weighted> terms, Patch<const float> from, Patch<float> to, std::size_t channels);

/// For one channel of an image whose pixels are `pixel_floats` apart, and one row of `width` outputs: adds each
/// output's slopes, times each of its nine pixels, to `to[pixel][slope]`. `slopes_each` is in whole blocks.
void add_products(Patch<const float> image, std::size_t pixel_floats, std::size_t width, const float* slopes,
                  std::size_t slopes_each, float* to);

}  // namespace paceline::kernels
