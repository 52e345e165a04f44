#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace paceline::data {

/// Labelled images, row by row, with channels varying fastest.
struct Samples {
  std::vector<std::uint8_t> pixels;
  std::vector<std::uint32_t> labels;

  [[nodiscard]] std::size_t size() const { return labels.size(); }
};

struct Dataset {
  Samples train;
  Samples test;
  std::size_t height = 1;
  std::size_t width = 1;
  std::size_t channels = 1;
  std::size_t classes = 0;
  /// Of the training pixels, scaled to 0..1.
  double mean = 0;
  double deviation = 1;
  Samples validation;

  [[nodiscard]] std::size_t sample_values() const { return height * width * channels; }
};

/// Reads a folder that holds the four IDX files of an MNIST-like set. Throws Error, naming the file at fault.
/// The share `validation` of each class is moved out of the training set: the same samples every time.
[[nodiscard]] Dataset load_dataset(const std::filesystem::path& folder, double validation = 0);

}  // namespace paceline::data
