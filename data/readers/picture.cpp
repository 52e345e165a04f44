#include "data/readers/picture.hpp"

#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr std::size_t max_file_bytes = std::size_t{256} << 20;
constexpr std::size_t max_pixels = std::size_t{1} << 27;

Error corrupt(const Entry& file, std::string_view why) {
  return input_error("{} is not a whole PNG or JPEG image ({}); mend it or remove it", file.name(), why);
}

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

Picture blank(const Entry& file, std::size_t height, std::size_t width, bool has_colour) {
  if (height * width == 0) throw corrupt(file, "it has no pixels");
  if (height * width > max_pixels) {
    throw input_error("{} has more than the limit of {} pixels", file.name(), max_pixels);
  }
  return {{height, width, has_colour ? 3U : 1U}};
}

Picture read_png(const Entry& file, const Bytes& bytes, bool only_shape) {
  png_image image{.version = PNG_IMAGE_VERSION};
  const std::unique_ptr<png_image, decltype(&png_image_free)> owner(&image, png_image_free);
  if (png_image_begin_read_from_memory(&image, bytes.data(), bytes.size()) == 0) throw corrupt(file, image.message);
  Picture picture = blank(file, image.height, image.width, (image.format & PNG_FORMAT_FLAG_COLOR) != 0);
  if (only_shape) return picture;
  // With the alpha channel, so that libpng blends nothing; and 16 bits are not taken for linear light.
  const auto channels = picture.shape.channels;
  image.format = channels == 3 ? PNG_FORMAT_RGBA : PNG_FORMAT_GA;
  image.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  Bytes& pixels = picture.pixels;
  pixels.resize(picture.shape.count() / channels * (channels + 1));
  if (png_image_finish_read(&image, nullptr, pixels.data(), 0, nullptr) == 0) throw corrupt(file, image.message);
  for (std::size_t at = 0; at < picture.shape.count(); ++at) pixels[at] = pixels[at + at / channels];
  pixels.resize(picture.shape.count());
  return picture;
}

// A warning counts as a fault, since that is all that a truncated file gets.
Picture read_jpeg(const Entry& file, const Bytes& bytes, bool only_shape) {
  const std::unique_ptr<void, decltype(&tjDestroy)> decoder(tjInitDecompress(), tjDestroy);
  const auto require = [&](int status) {
    if (status != 0) throw corrupt(file, tjGetErrorStr2(decoder.get()));
  };
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int colours = 0;
  require(tjDecompressHeader3(decoder.get(), bytes.data(), bytes.size(), &width, &height, &subsampling, &colours));
  if (colours == TJCS_CMYK || colours == TJCS_YCCK) throw input_error("{} is in CMYK; save it as RGB", file.name());
  Picture picture =
      blank(file, static_cast<std::size_t>(height), static_cast<std::size_t>(width), colours != TJCS_GRAY);
  if (only_shape) return picture;
  picture.pixels.resize(picture.shape.count());
  require(tjDecompress2(decoder.get(), bytes.data(), bytes.size(), picture.pixels.data(), width, 0, height,
                        colours == TJCS_GRAY ? TJPF_GRAY : TJPF_RGB, TJFLAG_ACCURATEDCT | TJFLAG_STOPONWARNING));
  return picture;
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
  if (bytes.size() >= 8 && png_sig_cmp(bytes.data(), 0, 8) == 0) return read_png(file, bytes, only_shape);
  if (bytes.size() >= 2 && bytes[0] == 0xFF && bytes[1] == 0xD8) return read_jpeg(file, bytes, only_shape);
  throw corrupt(file, bytes.empty() ? "it is empty" : "it starts as neither does");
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
