#include <algorithm>

#include "base/errors.hpp"
#include "data/readers/formats.hpp"
#include "data/readers/lines.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

constexpr Shape shape{32, 32, 3};
constexpr std::size_t pixels = 1024;
constexpr std::size_t image_bytes = 3 * pixels;

// A record is a label and three planes. CIFAR-100's has a coarse and a fine label, and only the size tells.
std::size_t label_bytes_of(const Entry& file) {
  Stream stream(file);
  std::vector<std::byte> block(std::size_t{1} << 16);
  std::size_t size = 0;
  while (const auto count = stream.read(block)) size += count;
  const bool fits_10 = size % (image_bytes + 1) == 0;
  const bool fits_100 = size % (image_bytes + 2) == 0;
  if (!fits_10 && !fits_100) {
    throw input_error("{} is truncated, or no CIFAR file: its {} bytes are no whole number of records of {} or {}",
                      file.name(), size, image_bytes + 1, image_bytes + 2);
  }
  const bool has_name_of_10 = lower(file.path.filename().string()).find("batch") != std::string::npos;
  return fits_10 && (!fits_100 || has_name_of_10) ? 1 : 2;
}

std::vector<std::string> class_names(const Source& source, std::string_view file_name) {
  std::vector<std::string> names;
  for (const Entry& entry : source.class_names) {
    if (lower(entry.path.filename().string()) != file_name) continue;
    Lines lines(entry);
    for (std::string line; names.size() < 256 && lines.next(line);) {
      if (!trimmed(line).empty()) names.emplace_back(trimmed(line));
    }
  }
  return names;
}

}  // namespace

void read_cifar(const Source& source, Collector& to) {
  const bool wants_coarse = lower(to.wishes().layout.label) == "coarse";
  if (to.wishes().is_users() && to.layout().label.empty()) to.layout().label = "fine";
  for (const Entry& file : source.files) {
    const auto label_bytes = label_bytes_of(file);
    const bool is_10 = label_bytes == 1;
    const auto names = class_names(source, is_10          ? "batches.meta.txt"
                                           : wants_coarse ? "coarse_label_names.txt"
                                                          : "fine_label_names.txt");
    const std::size_t classes = !names.empty() ? names.size() : is_10 ? 10 : wants_coarse ? 20 : 100;
    to.begin(file.name(), shape);
    Stream stream(file);
    std::vector<std::uint8_t> record(label_bytes + image_bytes);
    std::vector<std::uint8_t> image(image_bytes);
    for (std::size_t row = 0; stream.read(std::as_writable_bytes(std::span(record))) == record.size(); ++row) {
      const std::size_t label = record[wants_coarse ? 0 : label_bytes - 1];
      if (label >= classes) {
        throw input_error("{}, row {} (from 0): its label is {}, but there are {} classes", file.name(), row, label,
                          classes);
      }
      for (std::size_t at = 0; at < image_bytes; ++at) image[at] = record[label_bytes + at % 3 * pixels + at / 3];
      to.add(image);
      if (to.wishes().needs_labels) to.add_label(names.empty() ? std::to_string(label) : names[label]);
    }
  }
}

}  // namespace paceline::data
