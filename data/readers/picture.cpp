#include "data/readers/picture.hpp"

#include <libexif/exif-data.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/errors.hpp"
#include "data/readers/picture_decoders.hpp"

namespace paceline::data {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr std::size_t max_file_bytes = std::size_t{256} << 20;

Bytes bytes_of(const Entry& file) {
  Stream stream(file);
  Bytes bytes;
  std::size_t size = 0;
  while (size == bytes.size()) {
    if (size >= max_file_bytes) throw input_error("{} is larger than the limit of 256 MiB", file.name());
    bytes.resize(std::max<std::size_t>(2 * size, 4096));
    size += stream.read(std::as_writable_bytes(std::span(bytes).subspan(size)));
  }
  bytes.resize(size);
  return bytes;
}

// From 1 to 8; 1 is upright.
int orientation_in(const Bytes& exif) {
  if (exif.empty()) return 1;
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> data(
      exif_data_new_from_data(exif.data(), static_cast<unsigned>(exif.size())), exif_data_unref);
  const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

Picture upright(Picture stored, int orientation) {
  if (orientation == 1) return stored;
  const auto [height, width, channels] = stored.shape;
  const bool transposes = orientation >= 5;
  const bool mirrors_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const bool mirrors_columns = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
  Picture result{transposes ? Shape{width, height, channels} : stored.shape, Bytes(stored.pixels.size())};
  for (std::size_t pixel = 0; pixel < stored.pixels.size() / channels; ++pixel) {
    const auto y = mirrors_rows ? height - 1 - pixel / width : pixel / width;
    const auto x = mirrors_columns ? width - 1 - pixel % width : pixel % width;
    std::copy_n(&stored.pixels[pixel * channels], channels,
                &result.pixels[(transposes ? x * height + y : y * width + x) * channels]);
  }
  return result;
}

// Calls `use(old, share)` for each old pixel on one axis that the new pixel `at` covers.
template <class Use>
void cover(std::size_t at, std::size_t before, std::size_t after, Use use) {
  for (auto old = at * before / after; old * after < (at + 1) * before; ++old) {
    const auto overlap = std::min((old + 1) * after, (at + 1) * before) - std::max(old * after, at * before);
    use(old, static_cast<double>(overlap) / static_cast<double>(before));
  }
}

}  // namespace

Picture read_picture(const Entry& file, bool only_shape) {
  const Bytes bytes = bytes_of(file);
  const std::string_view start(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  const bool is_png = start.starts_with("\x89PNG");
  try {
    if (!is_png && !start.starts_with("\xFF\xD8"))
      throw Error(bytes.empty() ? "it is empty" : "it starts as neither does");
    StoredPicture stored = is_png ? decode_png(bytes, only_shape) : decode_jpeg(bytes, only_shape);
    return upright(std::move(stored.picture), orientation_in(stored.exif));
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::input) throw input_error("{} {}", file.name(), error.what());
    throw input_error("{} is not a whole PNG or JPEG image ({}); mend it or remove it", file.name(), error.what());
  }
}

Picture scaled(const Picture& picture, Shape shape) {
  const Shape before = picture.shape;
  Picture result{shape};
  for (std::size_t pixel = 0; pixel < shape.height * shape.width; ++pixel) {
    std::array<double, 3> colour{};
    cover(pixel / shape.width, before.height, shape.height, [&](std::size_t y, double tall) {
      cover(pixel % shape.width, before.width, shape.width, [&](std::size_t x, double wide) {
        const auto* old = &picture.pixels[(y * before.width + x) * before.channels];
        for (std::size_t channel = 0; channel < 3; ++channel) {
          colour[channel] += tall * wide * old[before.channels == 3 ? channel : 0];
        }
      });
    });
    if (shape.channels == 1) colour[0] = 0.299 * colour[0] + 0.587 * colour[1] + 0.114 * colour[2];
    for (const double value : std::span(colour).first(shape.channels)) {
      result.pixels.push_back(static_cast<std::uint8_t>(std::lround(value)));
    }
  }
  return result;
}

}  // namespace paceline::data
