#include "data/readers/libsvm.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "base/errors.hpp"
#include "data/readers/cells.hpp"
#include "data/readers/formats.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t sniffed_lines = 100;

}  // namespace

bool LibsvmRows::next() {
  do {
    if (!lines_.next(line_)) return false;
    rest_ = trimmed(std::string_view(line_).substr(0, line_.find('#')));
  } while (rest_.empty());
  label = take_word();
  if (label.find(':') != std::string_view::npos) throw fault("it has no label");
  if (label.find(',') != std::string_view::npos) throw fault("it has several labels, and only one is supported");
  if (is_missing(label)) throw fault("its label is missing");
  features.clear();
  while (!rest_.empty()) {
    if (const auto word = take_word(); !word.starts_with("qid:")) features.push_back(feature_in(word));
  }
  std::ranges::sort(features, {}, &Feature::index);
  const auto twin = std::ranges::adjacent_find(features, {}, &Feature::index);
  if (twin != features.end()) throw fault(fmt::format("it has the index {} twice", twin->index));
  return true;
}

Error LibsvmRows::fault(std::string_view what) const {
  return input_error("{}, row {}: {}", lines_.name(), lines_.number(), what);
}

std::string_view LibsvmRows::take_word() {
  const auto word = rest_.substr(0, rest_.find_first_of(" \t"));
  rest_ = trimmed(rest_.substr(word.size()));
  return word;
}

LibsvmRows::Feature LibsvmRows::feature_in(std::string_view word) const {
  std::size_t index = 0;
  const auto [colon, status] = std::from_chars(word.begin(), word.end(), index);
  const bool has_index = status == std::errc() && colon != word.end() && *colon == ':';
  const auto value = has_index ? number_in({colon + 1, word.end()}) : std::nullopt;
  if (!value) throw fault(fmt::format("{} is not INDEX:VALUE", cited(word)));
  if (!(std::abs(*value) <= std::numeric_limits<float>::max())) {
    throw fault(fmt::format("{} is not finite as a float", cited(word)));
  }
  if (index > max_index_) {
    throw fault(fmt::format("{} is past the limit of {} values", cited(word), max_index_));
  }
  return {index, *value};
}

void LibsvmRanges::add(const LibsvmRows& row) {
  if (!std::exchange(has_rows_, true)) {
    for (const auto [index, value] : row.features) ranges_[index].add(value);
  }
  std::erase_if(ranges_, [&](const auto& entry) {
    return !std::ranges::binary_search(row.features, entry.first, {}, &LibsvmRows::Feature::index);
  });
  for (const auto [index, value] : row.features) {
    if (const auto range = ranges_.find(index); range != ranges_.end()) range->second.add(value);
  }
}

std::vector<double> LibsvmRanges::offsets(std::size_t first_index, std::size_t width) const {
  std::vector<Range> all(width);
  for (const auto& [index, range] : ranges_) {
    if (index - first_index < width) all[index - first_index] = range;
  }
  return offsets_for(all);
}

bool looks_like_libsvm(const Entry& entry) {
  try {
    Lines lines(entry);
    for (std::string line; lines.number() < sniffed_lines && lines.next(line);) {
      const auto text = trimmed(std::string_view(line).substr(0, line.find('#')));
      const auto gap = text.find_first_of(" \t");
      if (gap == std::string_view::npos) continue;
      const auto second = trimmed(text.substr(gap));
      const auto colon = second.find(':');
      return text.find(';') == std::string_view::npos && colon != std::string_view::npos &&
             text.substr(0, gap).find(',') == std::string_view::npos &&
             (second.starts_with("qid:") || number_in(second.substr(0, colon)));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the reader of whatever else it is will say so.
  }
  return false;
}

// The first pass finds the width, the ranges, and whether indices start at 0 or 1.
void read_libsvm(const Source& source, Collector& to) {
  const Wishes& wishes = to.wishes();
  std::size_t least = 1;
  std::size_t most = 0;
  std::size_t rows = 0;
  LibsvmRanges ranges;
  for (const Entry& file : source.files) {
    for (LibsvmRows parser(file, max_sample_values); parser.next(); ++rows) {
      ranges.add(parser);
      if (parser.features.empty()) continue;
      least = std::min(least, parser.features.front().index);
      most = std::max(most, parser.features.back().index);
    }
  }
  if (rows == 0) throw input_error("{} holds no samples", source.files.front().name());
  const auto first = wishes.layout.first_index.value_or(least);
  const auto width = wishes.layout.shape ? wishes.layout.shape->count() : most + 1 - first;
  to.layout().first_index = first;
  if (wishes.is_users() && !wishes.wants_image()) to.layout().offsets = ranges.offsets(first, width);
  to.spool().require_room(static_cast<double>(rows) * static_cast<double>(width));

  std::vector<double> sample(width);
  for (const Entry& file : source.files) {
    to.begin(file.name(), {.channels = width});
    std::size_t unknown = 0;
    for (LibsvmRows parser(file, max_sample_values); parser.next();) {
      std::ranges::fill(sample, 0);
      for (const auto [index, value] : parser.features) {
        const bool is_known = index - first < width;
        if (!is_known && wishes.is_users()) throw parser.fault(fmt::format("the index {} is past data.shape", index));
        if (is_known) sample[index - first] = value;
        unknown += is_known ? 0 : 1;
      }
      to.add(sample);
      if (wishes.needs_labels) to.add_label(parser.label);
    }
    if (unknown == 0) continue;
    to.note(Severity::warning, fmt::format("{}: {} values have an index that the training data lacks, and are left out",
                                           file.name(), unknown));
  }
}

}  // namespace paceline::data
