#pragma once

#include <paceline/log.hpp>

#include "data/readers/layout.hpp"
#include "data/readers/stream.hpp"

namespace paceline::data {

/// Samples with a number to predict, stored feature by feature.
struct Regression {
  struct Cell {
    std::uint32_t sample = 0;
    float value = 0;
  };

  std::vector<float> targets;
  std::vector<std::vector<Cell>> features;  ///< Each without its zeros.
  /// As the header has them, or else the columns' numbers or the indices; with `=CATEGORY` or ` is missing` after it.
  std::vector<std::string> names;
  std::vector<double> offsets;  ///< Empty, or what was taken off each feature.
  double target_offset = 0;
};

/// From LIBSVM or a table. Throws Error, naming the file and the row.
[[nodiscard]] Regression read_regression(const Entry& file, const Wishes& wishes, const LogSink& log);

}  // namespace paceline::data
