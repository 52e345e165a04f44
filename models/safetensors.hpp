#pragma once

#include <filesystem>
#include <map>
#include <ostream>
#include <span>
#include <string>
#include <vector>

namespace paceline::models {

struct SavedTensor {
  std::string name;
  std::vector<std::size_t> shape;
  std::span<const float> values;
};

/// Writes a safetensors file, and adds the version of our metadata to it.
void write_safetensors(std::ostream& file, std::span<const SavedTensor> tensors,
                       std::map<std::string, std::string> metadata);

struct LoadedTensor {
  std::vector<std::size_t> shape;
  std::vector<float> values;
};

struct ModelFile {
  std::map<std::string, LoadedTensor> tensors;
  std::map<std::string, std::string> metadata;
};

/// Reads what write_safetensors() wrote. Throws Error, naming the file.
[[nodiscard]] ModelFile read_safetensors(const std::filesystem::path& path);

}  // namespace paceline::models
