#pragma once

#include "data/readers/dataset.hpp"

namespace paceline::test {

/// Adds what it logs to `notes`.
inline data::Dataset load(const data::Settings& settings, std::string* notes = nullptr) {
  return data::load_dataset(settings, [notes](Severity, std::string_view text) {
    if (notes != nullptr) notes->append(text).append("\n");
  });
}

inline data::Dataset load(const std::filesystem::path& path) { return load(data::Settings{path}); }

inline std::vector<float> values_of(const data::Samples& samples) {
  std::vector<float> values;
  for (std::size_t sample = 0; sample < samples.size(); ++sample) {
    const auto add = [&](const auto* row) { values.insert(values.end(), row, row + samples.values.shape.count()); };
    if (samples.values.are_floats) {
      add(reinterpret_cast<const float*>(samples.row(sample)));
    } else {
      add(reinterpret_cast<const std::uint8_t*>(samples.row(sample)));
    }
  }
  return values;
}

}  // namespace paceline::test
