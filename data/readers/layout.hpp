#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "data/samples.hpp"

namespace paceline::data {

// A dense first layer for more would have half a billion weights.
constexpr std::size_t max_sample_values = std::size_t{1} << 20;

/// How a table's column becomes values of a sample: its number, or a 0 or 1 for each category; and then perhaps a 1 if
/// the cell is missing.
struct Column {
  std::string name;       ///< Empty if the table has no header.
  std::size_t place = 0;  ///< From 0.
  std::vector<std::string> categories;
  std::optional<double> fill;  ///< For a missing number.
  bool marks_missing = false;

  [[nodiscard]] std::size_t values() const {
    return (categories.empty() ? 1 : categories.size()) + (marks_missing ? 1 : 0);
  }
  friend bool operator==(const Column&, const Column&) = default;
};

/// How a source's values are laid out. A saved model keeps it, so that later data is read as its training data was.
struct Layout {
  std::optional<Shape> shape;
  std::vector<Column> columns;             ///< A table's inputs.
  std::string label;                       ///< Its column's name, or its number from 1.
  std::optional<std::size_t> first_index;  ///< Of a LIBSVM file.
  /// Empty, or what is taken off each value before it becomes a float, which would round a Unix time to 128 s.
  std::vector<double> offsets;

  std::size_t width = 0;  ///< Of the table. If it is 0, the next three and the columns' places are unknown.
  std::size_t label_place = 0;
  bool has_numbers_as_labels = false;
  std::vector<std::string> left_out;  ///< The names of its other columns.

  /// The run began before checkpoints recorded their data, and keeps the rules of then: every spelling of a label is a
  /// class but for equal numbers, columns of identifiers are inputs, and named columns may be an image.
  bool is_version_1 = false;

  friend bool operator==(const Layout&, const Layout&) = default;
};

/// The least and the most of some values.
struct Range {
  double least = std::numeric_limits<double>::infinity();
  double most = -least;

  void add(double value) {
    least = std::min(least, value);
    most = std::max(most, value);
  }
  /// 0 unless they lie so far from that, for their spread, that floats would keep under 14 bits of it.
  [[nodiscard]] double offset() const { return most > least && std::abs(least) > 1024 * (most - least) ? least : 0; }
};

/// Layout::offsets for values with these ranges.
[[nodiscard]] std::vector<double> offsets_for(std::span<const Range> ranges);

/// As JSON.
[[nodiscard]] std::string text_of(const Layout& layout);
/// Throws Error if it is damaged, or its parts do not fit each other.
[[nodiscard]] Layout layout_of(std::string_view text);

/// What the readers are told.
struct Wishes {
  /// Whose layout it is. The user's has at most a shape and a label.
  enum class Follows : std::uint8_t { user, model, run };

  Layout layout;
  std::vector<std::string> ignored;  ///< Columns, as is the next.
  std::vector<std::string> kept;
  Follows follows = Follows::user;
  bool needs_labels = true;

  [[nodiscard]] bool is_users() const { return follows == Follows::user; }
  [[nodiscard]] bool wants_image() const { return layout.shape && layout.shape->is_image(); }
};

}  // namespace paceline::data
