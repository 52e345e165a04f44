#pragma once

#include "data/readers/stream.hpp"
#include "data/samples.hpp"

namespace paceline::data {

/// Grey or RGB, in bytes.
struct Picture {
  Shape shape;
  std::vector<std::uint8_t> pixels;
};

/// Decodes a PNG or JPEG file, whatever its name, turns it as its EXIF says, and drops any transparency. Throws Error,
/// naming the file.
[[nodiscard]] Picture read_picture(const Entry& file, bool only_shape = false);

/// Each new pixel is the mean of the area that it covers. `shape` has 1 or 3 channels.
[[nodiscard]] Picture scaled(const Picture& picture, Shape shape);

}  // namespace paceline::data
