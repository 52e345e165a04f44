#pragma once

#include <paceline/log.hpp>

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
  std::vector<std::string> names;           ///< As the header has them, or else the columns' numbers or the indices.
};

/// From LIBSVM or a table. `label` names the table's column of targets, or is empty. Throws Error, naming the file and
/// the row.
[[nodiscard]] Regression read_regression(const Entry& file, const std::string& label,
                                         std::span<const std::string> ignored, const LogSink& log);

}  // namespace paceline::data
