#pragma once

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

}  // namespace paceline::models
