#pragma once

#include <cstdint>
#include <optional>

#include "data/readers/stream.hpp"

namespace paceline::data {

enum class Format : std::uint8_t { arrays, cifar, csv, images, libsvm };

/// The files of one set of samples.
struct Source {
  Format format = Format::csv;
  std::vector<Entry> files;
  std::optional<Entry> labels;     ///< Of an array.
  std::vector<Entry> class_names;  ///< Of CIFAR files.
  std::filesystem::path folder;    ///< Of images. The folders in it are their classes.
};

struct Sources {
  Source train;  ///< Or the only one.
  std::optional<Source> test;
  std::vector<std::string> unused;  ///< What lies beside them, and might have been data.
};

/// Recognises the data at a file or a folder. Throws Error if there is none, or it is not clear which is meant.
[[nodiscard]] Sources find_sources(const std::filesystem::path& path);

}  // namespace paceline::data
