#include "models/safetensors.hpp"

#include <bit>

#include <nlohmann/json.hpp>

namespace paceline::models {

static_assert(std::endian::native == std::endian::little, "The format is little-endian.");

void write_safetensors(std::ostream& file, std::span<const SavedTensor> tensors,
                       std::map<std::string, std::string> metadata) {
  metadata["paceline_model_version"] = "1";
  metadata["format"] = "pt";  // The layouts are PyTorch's, and some loaders ask.
  nlohmann::ordered_json header{{"__metadata__", metadata}};
  std::size_t offset = 0;
  for (const SavedTensor& tensor : tensors) {
    const auto end = offset + tensor.values.size_bytes();
    header[tensor.name] = {{"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  auto text = header.dump();
  text.append((8 - text.size() % 8) % 8, ' ');  // So that a reader can map the floats in place.

  const std::uint64_t size = text.size();
  file.write(reinterpret_cast<const char*>(&size), sizeof size) << text;
  for (const SavedTensor& tensor : tensors) {
    file.write(reinterpret_cast<const char*>(tensor.values.data()),
               static_cast<std::streamsize>(tensor.values.size_bytes()));
  }
}

}  // namespace paceline::models
