#pragma once

#include <map>

#include <paceline/error.hpp>

#include "data/readers/layout.hpp"
#include "data/readers/lines.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {

/// Lines of `LABEL INDEX:VALUE...`, with comments from a #. Methods throw Error, naming the file and the row.
class LibsvmRows {
 public:
  struct Feature {
    std::size_t index = 0;
    double value = 0;
  };

  LibsvmRows(const Entry& entry, std::size_t max_index) : lines_(entry), max_index_(max_index) {}

  /// Returns false after the last.
  bool next();
  [[nodiscard]] Error fault(std::string_view what) const;

  std::string_view label;
  std::vector<Feature> features;  ///< By rising index.

 private:
  std::string_view take_word();
  [[nodiscard]] Feature feature_in(std::string_view word) const;

  Lines lines_;
  std::size_t max_index_;
  std::string line_;
  std::string_view rest_;
};

/// Those of the features that every row has. Any other is 0 somewhere, and so needs no offset.
class LibsvmRanges {
 public:
  void add(const LibsvmRows& row);
  [[nodiscard]] std::vector<double> offsets(std::size_t first_index, std::size_t width) const;

 private:
  bool has_rows_ = false;
  std::map<std::size_t, Range> ranges_;
};

}  // namespace paceline::data
