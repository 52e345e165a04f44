#pragma once

#include "data/readers/picture.hpp"

/// Both give the values that Pillow does, and so apply no gamma or colour profile. They throw an Error of kind
/// `running` with the damage, or of kind `input` with the limit that was passed.
namespace paceline::data {

struct StoredPicture {
  Picture picture;                 ///< With `only_shape`, it has no pixels.
  std::vector<std::uint8_t> exif;  ///< Empty, or from "Exif" on.
};

[[nodiscard]] StoredPicture decode_png(std::span<const std::uint8_t> bytes, bool only_shape);
[[nodiscard]] StoredPicture decode_jpeg(std::span<const std::uint8_t> bytes, bool only_shape);

}  // namespace paceline::data
