// Both libraries report errors by longjmp, so no object with a destructor is made between a setjmp and a call to them.

#include "data/readers/picture_decoders.hpp"

#include <png.h>

#include <array>
#include <csetjmp>
#include <cstdio>
#include <cstring>

// These need <cstdio> first, and in this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "base/errors.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t max_pixels = std::size_t{1} << 27;
constexpr std::array<std::uint8_t, 6> exif_start{'E', 'x', 'i', 'f', 0, 0};

Shape checked_shape(std::size_t height, std::size_t width, bool has_colour) {
  if (height * width > max_pixels) throw input_error("has more than the limit of {} pixels", max_pixels);
  return {height, width, has_colour ? 3U : 1U};
}

class PngDecoder {
 public:
  explicit PngDecoder(std::span<const std::uint8_t> bytes) : rest_(bytes) {}
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  void decode(StoredPicture& to, bool only_shape) {
    if (info_ == nullptr) throw std::bad_alloc();
    if (setjmp(png_jmpbuf(png_)) != 0) throw Error(cause_);  // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp)
    png_set_read_fn(png_, this, read);
    png_read_info(png_, info_);
    Picture& picture = to.picture;
    picture.shape = checked_shape(png_get_image_height(png_, info_), png_get_image_width(png_, info_),
                                  (png_get_color_type(png_, info_) & PNG_COLOR_MASK_COLOR) != 0);
    png_bytep exif = nullptr;
    if (png_uint_32 size = 0; png_get_eXIf_1(png_, info_, &size, &exif) != 0) {
      to.exif.assign(exif_start.begin(), exif_start.end());
      to.exif.insert(to.exif.end(), exif, exif + size);
    }
    if (only_shape) return;
    png_set_expand(png_);
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    const auto passes = static_cast<std::size_t>(png_set_interlace_handling(png_));
    png_read_update_info(png_, info_);
    const auto row_bytes = picture.shape.width * picture.shape.channels;
    check(png_get_rowbytes(png_, info_) == row_bytes, "libpng gives bytes of grey or RGB");
    picture.pixels.resize(picture.shape.count());
    for (std::size_t row = 0; row < passes * picture.shape.height; ++row) {
      png_read_row(png_, &picture.pixels[row % picture.shape.height * row_bytes], nullptr);
    }
  }

 private:
  static void read(png_structp png, png_bytep to, std::size_t count) {
    auto& rest = static_cast<PngDecoder*>(png_get_io_ptr(png))->rest_;
    if (count > rest.size()) png_error(png, "it ends too soon");
    std::memcpy(to, rest.data(), count);
    rest = rest.subspan(count);
  }
  static void fail(png_structp png, png_const_charp cause) {
    static_cast<PngDecoder*>(png_get_error_ptr(png))->cause_ = cause;
    png_longjmp(png, 1);
  }

  std::span<const std::uint8_t> rest_;
  std::string cause_;
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, fail, [](png_structp, png_const_charp) {});
  png_infop info_ = png_create_info_struct(png_);
};

class JpegDecoder {
 public:
  explicit JpegDecoder(std::span<const std::uint8_t> bytes) : bytes_(bytes) {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = fail;
    errors_.emit_message = on_message;
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  void decode(StoredPicture& to, bool only_shape) {
    if (setjmp(on_failure_) != 0) throw Error(cause_.data());  // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp)
    jpeg_create_decompress(&jpeg_);
    jpeg_mem_src(&jpeg_, bytes_.data(), bytes_.size());
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&jpeg_, TRUE);
    Picture& picture = to.picture;
    picture.shape = checked_shape(jpeg_.image_height, jpeg_.image_width, jpeg_.out_color_space != JCS_GRAYSCALE);
    for (const auto* marker = jpeg_.marker_list; marker != nullptr && to.exif.empty(); marker = marker->next) {
      if (marker->data_length < exif_start.size() || !std::equal(exif_start.begin(), exif_start.end(), marker->data))
        continue;
      to.exif.assign(marker->data, marker->data + marker->data_length);
    }
    if (only_shape) return;
    const bool is_cmyk = jpeg_.out_color_space == JCS_CMYK;
    if (!is_cmyk && picture.shape.channels == 3) jpeg_.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg_);
    const auto row_bytes = picture.shape.width * static_cast<std::size_t>(jpeg_.output_components);
    picture.pixels.resize(picture.shape.height * row_bytes);
    while (jpeg_.output_scanline < jpeg_.output_height) {
      JSAMPROW row = &picture.pixels[jpeg_.output_scanline * row_bytes];
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
    if (is_cmyk) convert_to_rgb(picture);
  }

 private:
  // JPEG has the inks inverted, as Adobe writes them.
  static void convert_to_rgb(Picture& picture) {
    auto& pixels = picture.pixels;
    for (std::size_t at = 0; at < picture.shape.count(); ++at) {
      pixels[at] = static_cast<std::uint8_t>((pixels[at + at / 3] * pixels[at / 3 * 4 + 3] + 127) / 255);
    }
    pixels.resize(picture.shape.count());
  }

  [[noreturn]] static void fail(j_common_ptr jpeg) {
    auto* decoder = static_cast<JpegDecoder*>(jpeg->client_data);
    jpeg->err->format_message(jpeg, decoder->cause_.data());
    std::longjmp(decoder->on_failure_, 1);  // NOLINT(cert-err52-cpp,modernize-avoid-setjmp-longjmp)
  }

  // Any other warning means that pixels are lost. So does an early end, but a file of one scan then gets a second one.
  static void on_message(j_common_ptr jpeg, int level) {
    const int code = jpeg->err->msg_code;
    const bool is_harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_ADOBE_XFORM || code == JWRN_JFIF_MAJOR ||
                             code == JWRN_NOT_SEQUENTIAL;
    const jpeg_decompress_struct& own = static_cast<JpegDecoder*>(jpeg->client_data)->jpeg_;
    const bool has_one_scan =
        own.progressive_mode == FALSE && own.arith_code == FALSE && own.comps_in_scan == own.num_components;
    if (level < 0 && !is_harmless && !(code == JWRN_JPEG_EOF && has_one_scan)) fail(jpeg);
  }

  std::span<const std::uint8_t> bytes_;
  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf on_failure_{};
  std::array<char, JMSG_LENGTH_MAX> cause_{};
};

}  // namespace

StoredPicture decode_png(std::span<const std::uint8_t> bytes, bool only_shape) {
  StoredPicture stored;
  PngDecoder(bytes).decode(stored, only_shape);
  return stored;
}

StoredPicture decode_jpeg(std::span<const std::uint8_t> bytes, bool only_shape) {
  StoredPicture stored;
  JpegDecoder(bytes).decode(stored, only_shape);
  return stored;
}

}  // namespace paceline::data
