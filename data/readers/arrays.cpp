#include <cmath>
#include <limits>

#include "base/errors.hpp"
#include "data/readers/array_file.hpp"
#include "data/readers/cells.hpp"
#include "data/readers/formats.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t most_channels = 4;

Error fault(const ArrayFile& array, std::size_t row, std::string_view what) {
  return input_error("{}, row {} (from 0): {}", array.name(), row, what);
}

bool has_channels_first(const std::vector<std::size_t>& extents, const std::optional<Shape>& wanted) {
  if (extents.size() != 4) return false;
  if (wanted == Shape{extents[1], extents[2], extents[3]}) return false;
  return wanted == Shape{extents[2], extents[3], extents[1]} ||
         (extents[1] <= most_channels && extents[3] > most_channels);
}

// It takes a pass of its own.
std::vector<double> offsets_in(const Entry& file, const Collector& to) {
  ArrayFile array(file, to.spool().folder());
  if (array.shape().size() > 2 || array.holds_bytes() || array.holds_text() || to.wishes().wants_image()) return {};
  std::vector<Range> ranges(array.row_values());
  for (std::size_t row = 0; row < array.rows(); ++row) {
    array.next();
    for (std::size_t at = 0; at < ranges.size(); ++at) ranges[at].add(array.number(at));
  }
  return offsets_for(ranges);
}

void read_values(ArrayFile& array, Collector& to) {
  if (array.holds_text()) throw input_error("{} holds text, where numbers are needed", array.name());
  auto extents = array.shape();
  const bool is_planar = has_channels_first(extents, to.wishes().layout.shape);
  if (extents.size() < 3) extents.insert(extents.begin() + 1, 2, 1);
  extents.resize(4, 1);
  const Shape shape = is_planar ? Shape{extents[2], extents[3], extents[1]} : Shape{extents[1], extents[2], extents[3]};
  to.begin(array.name(), shape);
  if (is_planar) {
    to.note(Severity::info, fmt::format("{}: its second dimension is taken for the channels", array.name()));
  }

  const auto pixels = shape.height * shape.width;
  std::vector<double> sample(shape.count());
  for (std::size_t row = 0; row < array.rows(); ++row) {
    const auto bytes = array.next();
    if (array.holds_bytes() && !is_planar) {
      to.add(bytes);
      continue;
    }
    for (std::size_t at = 0; at < sample.size(); ++at) {
      const double value = array.number(at);
      if (!(std::abs(value) <= std::numeric_limits<float>::max())) {
        throw fault(
            array, row,
            fmt::format("value {} is {}, which is not finite as a float; correct it, or remove the row", at, value));
      }
      sample[is_planar ? at % pixels * shape.channels + at / pixels : at] = value;
    }
    to.add(sample);
  }
}

// The place of the one 1 among zeros.
std::string hot_place(const ArrayFile& array, std::size_t row) {
  std::vector<std::size_t> hot;
  for (std::size_t at = 0; at < array.row_values() && !array.holds_text(); ++at) {
    if (array.number(at) != 0) hot.push_back(at);
  }
  if (hot.size() != 1 || array.number(hot.front()) != 1) throw fault(array, row, "it is neither one label nor one-hot");
  return std::to_string(hot.front());
}

void read_labels(ArrayFile& array, Collector& to) {
  for (std::size_t row = 0; row < array.rows(); ++row) {
    array.next();
    const auto text = array.row_values() > 1 ? hot_place(array, row) : array.text(0);
    if (is_missing(text)) throw fault(array, row, "its label is missing");
    to.add_label(text);
  }
}

}  // namespace

void read_arrays(const Source& source, Collector& to) {
  if (to.wishes().is_users()) to.layout().offsets = offsets_in(source.files.front(), to);
  ArrayFile values(source.files.front(), to.spool().folder());
  if (!to.wishes().needs_labels) return read_values(values, to);
  if (!source.labels) {
    throw input_error("{} has no labels beside it; call them as it is called, with labels for images or y for x",
                      values.name());
  }
  ArrayFile labels(*source.labels, to.spool().folder());
  read_values(values, to);  // First, since a header that promises too much is the deeper fault.
  if (values.rows() != labels.rows()) {
    throw input_error("{} holds {} samples, but {} holds {} labels", values.name(), values.rows(), labels.name(),
                      labels.rows());
  }
  read_labels(labels, to);
}

}  // namespace paceline::data
