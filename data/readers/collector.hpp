#pragma once

#include <map>

#include <paceline/log.hpp>

#include "data/readers/spool.hpp"
#include "data/samples.hpp"

namespace paceline::data {

// A dense first layer for more would have half a billion weights.
constexpr std::size_t max_sample_values = std::size_t{1} << 20;
constexpr std::size_t max_samples = std::size_t{1} << 31;
constexpr std::size_t max_classes = std::size_t{1} << 16;

/// How a source's values are laid out. A saved model keeps it, so that later data is read as its training data was.
struct Layout {
  std::optional<Shape> shape;
  std::vector<std::string> columns;        ///< Of a table with a header.
  std::string label;                       ///< Its column's name, or its number from 1.
  std::optional<std::size_t> first_index;  ///< Of a LIBSVM file.
};

/// What the readers are told.
struct Wishes {
  Layout layout;
  std::vector<std::string> ignored;  ///< Columns.
  bool follows = false;              ///< The layout is that of the training data, and not the user's.
  bool needs_labels = true;
};

struct Note {
  Severity severity = Severity::info;
  std::string text;
};

/// A source, in the one form that all formats are brought to.
struct Contents {
  Values values;
  std::size_t count = 0;
  std::vector<std::uint32_t> labels;  ///< Places in `names`; empty if there are none.
  std::vector<std::string> names;     ///< In the order that they came.
  Layout layout;
  std::vector<Note> notes;  ///< On all that was guessed, changed or left out.
};

/// Takes what a reader finds, and writes the values to a spool: as bytes while all are whole numbers up to 255, and
/// otherwise as floats. Methods throw Error.
class Collector {
 public:
  Collector(Spool& spool, Wishes wishes) : spool_(spool), wishes_(std::move(wishes)) {}

  [[nodiscard]] const Wishes& wishes() const { return wishes_; }
  [[nodiscard]] Spool& spool() const { return spool_; }
  /// For the reader to fill in, but for the shape.
  [[nodiscard]] Layout& layout() { return contents_.layout; }

  /// Comes before the samples of each file.
  void begin(const std::string& file, Shape shape);
  void add(std::span<const std::uint8_t> sample);
  void add(std::span<const float> sample);
  /// "1", "+1" and "1.0" are one label. Returns its place among the names.
  std::uint32_t add_label(std::string_view text);
  void note(Severity severity, std::string text);

  /// The result's values have no memory yet.
  [[nodiscard]] Contents finish();

 private:
  void count_sample();

  Spool& spool_;
  Wishes wishes_;
  Contents contents_;
  std::string file_;
  std::map<std::string, std::uint32_t, std::less<>> places_;  // By each spelling.
  std::vector<std::uint8_t> bytes_;
  std::vector<float> floats_;
};

}  // namespace paceline::data
