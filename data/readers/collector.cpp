#include "data/readers/collector.hpp"

#include <xxhash.h>

#include <algorithm>
#include <cmath>

#include "base/errors.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t max_label_bytes = 1024;
constexpr std::size_t max_notes = 20;
constexpr std::size_t least_guessed_side = 8;

bool fits(Shape found, Shape wanted) {
  return found == wanted || (found.count() == wanted.count() && !(found.is_image() && wanted.is_image()));
}

}  // namespace

void Collector::begin(const std::string& file, Shape shape) {
  if (shape.count() == 0) throw input_error("{} holds no values besides its labels", file);
  if (shape.count() > max_sample_values) {
    throw input_error("{} has samples of {}, which is past the limit of {} values", file, shape.text(),
                      max_sample_values);
  }
  if (const auto& wanted = wishes_.layout.shape; wanted && !fits(shape, *wanted)) {
    throw input_error("the samples of {} are {}, but {} {}", file, shape.text(),
                      wishes_.is_users() ? "data.shape is" : "those of the training data are", wanted->text());
  }
  if (!file_.empty() && shape != contents_.values.shape) {
    throw input_error("the samples of {} are {}, but those of {} are {}", file, shape.text(), file_,
                      contents_.values.shape.text());
  }
  file_ = file;
  contents_.values.shape = shape;
}

void Collector::count_sample(std::span<const std::byte> values) {
  if (++contents_.count > max_samples) throw input_error("{} has more than {} samples", file_, max_samples);
  contents_.hashes.push_back(XXH3_64bits(values.data(), values.size()));
}

void Collector::add_bytes(std::span<const std::uint8_t> sample) {
  if (contents_.values.are_floats) floats_.assign(sample.begin(), sample.end());
  spool_.append(contents_.values.are_floats ? std::as_bytes(std::span(floats_)) : std::as_bytes(sample));
  count_sample(std::as_bytes(sample));
}

void Collector::add(std::span<const std::uint8_t> sample) {
  if (contents_.layout.offsets.empty()) return add_bytes(sample);
  add(std::vector<double>(sample.begin(), sample.end()));
}

// A sample that fits bytes is hashed as those however it is stored, so that added samples change no other's hash.
void Collector::add(std::span<const double> sample) {
  const auto& offsets = contents_.layout.offsets;
  floats_.resize(sample.size());
  bytes_.resize(sample.size());
  constexpr double largest = std::numeric_limits<float>::max();
  for (std::size_t at = 0; at < sample.size(); ++at) {
    floats_[at] =
        static_cast<float>(std::clamp(sample[at] - (offsets.empty() ? 0 : offsets[at]), -largest, largest)) + 0.0F;
    bytes_[at] = static_cast<std::uint8_t>(std::clamp(floats_[at], 0.0F, 255.0F));
  }
  if (std::ranges::equal(floats_, bytes_)) return add_bytes(bytes_);
  if (!std::exchange(contents_.values.are_floats, true)) spool_.widen();
  spool_.append(std::as_bytes(std::span(floats_)));
  count_sample(std::as_bytes(std::span(floats_)));
}

std::uint32_t Collector::add_label(std::string_view text) {
  auto place = places_.find(text);
  if (place == places_.end()) {
    if (text.size() > max_label_bytes) {
      throw input_error("{}: the label {} is longer than {} bytes", file_, cited(text), max_label_bytes);
    }
    if (contents_.names.size() == max_classes) {
      throw input_error("{} has more than {} different labels; see that data.label names classes", file_, max_classes);
    }
    place = places_.try_emplace(std::string(text), contents_.names.size()).first;
    contents_.names.push_back(as_utf8(text));  // That of a folder or an array may be in any encoding.
  }
  return contents_.labels.emplace_back(place->second);
}

void Collector::note(Severity severity, std::string text) {
  auto& notes = contents_.notes;
  if (notes.size() < max_notes) {
    notes.push_back({severity, as_utf8(text)});
  } else {
    notes.back() = {Severity::warning, as_utf8(fmt::format("{}: further remarks are left out", file_))};
  }
}

Contents Collector::finish() {
  if (contents_.count == 0) throw input_error("{} holds no samples", file_);
  Shape& shape = contents_.values.shape;
  const auto side = static_cast<std::size_t>(std::lround(std::sqrt(shape.count())));
  if (wishes_.layout.shape) {
    shape = *wishes_.layout.shape;
  } else if (may_be_images_ && contents_.layout.offsets.empty() && !shape.is_image() && !contents_.values.are_floats &&
             side >= least_guessed_side && side * side == shape.count()) {
    shape = {side, side, 1};
    note(Severity::info,
         fmt::format("{}: its rows of bytes are taken as images of {}x{}; for a table, set data.shape to [{}]", file_,
                     side, side, shape.count()));
  }
  contents_.layout.shape = shape;
  return std::move(contents_);
}

}  // namespace paceline::data
