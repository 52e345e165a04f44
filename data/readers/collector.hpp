#pragma once

#include <map>

#include <paceline/log.hpp>

#include "data/readers/layout.hpp"
#include "data/readers/spool.hpp"

namespace paceline::data {

constexpr std::size_t max_samples = std::size_t{1} << 31;
constexpr std::size_t max_classes = std::size_t{1} << 16;

struct Note {
  Severity severity = Severity::info;
  std::string text;
};

/// A source, in the one form that all formats are brought to.
struct Contents {
  Values values;
  std::size_t count = 0;
  std::vector<std::uint32_t> labels;  ///< Places in `names`; empty if there are none.
  std::vector<std::string> names;     ///< Each spelling, in the order that they came.
  std::vector<std::uint64_t> hashes;  ///< Of each sample's values.
  Layout layout;
  std::vector<Note> notes;  ///< On all that was guessed, changed or left out.
};

/// Takes what a reader finds, and writes the values to a spool: as bytes while all are whole numbers up to 255, and
/// otherwise as floats. Methods throw Error.
class Collector {
 public:
  Collector(Spool& spool, Wishes wishes) : spool_(spool), wishes_(std::move(wishes)) {
    contents_.layout = wishes_.layout;
  }

  [[nodiscard]] const Wishes& wishes() const { return wishes_; }
  [[nodiscard]] Spool& spool() const { return spool_; }
  /// For the reader to fill in, but for the shape.
  [[nodiscard]] Layout& layout() { return contents_.layout; }

  /// Comes before the samples of each file.
  void begin(const std::string& file, Shape shape);
  void add(std::span<const std::uint8_t> sample);
  /// It takes off the layout's offsets.
  void add(std::span<const double> sample);
  /// Otherwise flat rows of bytes whose length is a square are taken for grey images.
  void rule_out_images() { may_be_images_ = false; }
  /// Returns its place among the names.
  std::uint32_t add_label(std::string_view text);
  void note(Severity severity, std::string text);

  /// The result's values have no memory yet.
  [[nodiscard]] Contents finish();

 private:
  void add_bytes(std::span<const std::uint8_t> sample);
  void count_sample(std::span<const std::byte> values);

  Spool& spool_;
  Wishes wishes_;
  Contents contents_;
  std::string file_;
  bool may_be_images_ = true;
  std::map<std::string, std::uint32_t, std::less<>> places_;  // By each spelling.
  std::vector<std::uint8_t> bytes_;
  std::vector<float> floats_;
};

}  // namespace paceline::data
