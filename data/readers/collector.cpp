#include "data/readers/collector.hpp"

#include <algorithm>
#include <cmath>

#include "base/errors.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t max_label_bytes = 1024;
constexpr std::size_t max_notes = 20;
constexpr std::size_t least_guessed_side = 8;

// A code such as 007 or 2E5 stays as it is, as does a number that a double would round.
std::string canonical(std::string_view text) {
  const auto value = number_in(text);
  const bool is_padded = text.size() > 1 && text[0] == '0' && text[1] != '.';
  const bool is_code = text.find_first_of("eE") != std::string_view::npos && text.find('.') == std::string_view::npos;
  if (!value || is_padded || is_code || !(std::abs(*value) < 1e15)) return as_utf8(text);
  return fmt::format("{}", *value + 0.0);  // The sum turns -0 into 0.
}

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
                      wishes_.follows ? "those of the training data are" : "data.shape is", wanted->text());
  }
  if (!file_.empty() && shape != contents_.values.shape) {
    throw input_error("the samples of {} are {}, but those of {} are {}", file, shape.text(), file_,
                      contents_.values.shape.text());
  }
  file_ = file;
  contents_.values.shape = shape;
}

void Collector::count_sample() {
  if (++contents_.count > max_samples) throw input_error("{} has more than {} samples", file_, max_samples);
}

void Collector::add(std::span<const std::uint8_t> sample) {
  if (contents_.values.are_floats) floats_.assign(sample.begin(), sample.end());
  spool_.append(contents_.values.are_floats ? std::as_bytes(std::span(floats_)) : std::as_bytes(sample));
  count_sample();
}

void Collector::add(std::span<const float> sample) {
  if (!contents_.values.are_floats) {
    bytes_.resize(sample.size());
    std::ranges::transform(sample, bytes_.begin(), [](float value) { return std::clamp(value, 0.0F, 255.0F); });
    if (std::ranges::equal(sample, bytes_)) return add(bytes_);
    spool_.widen();
    contents_.values.are_floats = true;
  }
  spool_.append(std::as_bytes(sample));
  count_sample();
}

std::uint32_t Collector::add_label(std::string_view text) {
  auto place = places_.find(text);
  if (place == places_.end()) {
    auto& names = contents_.names;
    if (text.size() > max_label_bytes) {
      throw input_error("{}: the label {} is longer than {} bytes", file_, cited(text), max_label_bytes);
    }
    const auto [same, is_new] = places_.try_emplace(canonical(text), names.size());
    if (is_new) names.push_back(same->first);
    if (names.size() > max_classes) {
      throw input_error("{} has more than {} different labels; see that data.label names classes", file_, max_classes);
    }
    place = places_.try_emplace(std::string(text), same->second).first;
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
  } else if (!shape.is_image() && !contents_.values.are_floats && side >= least_guessed_side &&
             side * side == shape.count()) {
    shape = {side, side, 1};
    note(Severity::info,
         fmt::format("{}: its rows of bytes are taken as images of {}x{}; for a table, set data.shape to [{}]", file_,
                     side, side, shape.count()));
  }
  contents_.layout.shape = shape;
  return std::move(contents_);
}

}  // namespace paceline::data
