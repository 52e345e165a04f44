#include "models/safetensors.hpp"

#include <bit>
#include <fstream>

#include <nlohmann/json.hpp>

#include "base/errors.hpp"

namespace paceline::models {
namespace {

constexpr const char* version_key = "paceline_model_version";
constexpr const char* version = "2";
constexpr std::uint64_t max_header_bytes = 100'000'000;  // The format's own limit.

void require_version(const std::string& name, const std::map<std::string, std::string>& metadata) {
  const auto found = metadata.find(version_key);
  if (found == metadata.end()) throw input_error("{} was not written by paceline train", name);
  if (found->second == "1" || found->second == version) return;
  throw input_error("{} is a model of version {:.8}, but this Paceline reads up to {}; upgrade it", name, found->second,
                    version);
}

}  // namespace

static_assert(std::endian::native == std::endian::little, "The format is little-endian.");

void write_safetensors(std::ostream& file, std::span<const SavedTensor> tensors,
                       std::map<std::string, std::string> metadata) {
  metadata[version_key] = version;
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

ModelFile read_safetensors(const std::filesystem::path& path) {
  const auto name = path.string();
  std::error_code error;
  std::uint64_t rest = std::filesystem::file_size(path, error);
  if (error) throw input_error("cannot read {}: {}", name, error.message());
  std::ifstream file(path, std::ios::binary);
  if (!file) throw input_error("cannot read {}: {}", name, errno_text());
  const auto damaged = [&] { return input_error("{} is truncated, or is no model in the safetensors format", name); };
  const auto read = [&](void* to, std::uint64_t bytes) {
    if (bytes > rest || !file.read(static_cast<char*>(to), static_cast<std::streamsize>(bytes))) throw damaged();
    rest -= bytes;
  };
  std::uint64_t size = 0;
  read(&size, sizeof size);
  if (size > std::min(rest, max_header_bytes)) throw damaged();
  std::string text(size, '\0');
  read(text.data(), size);

  ModelFile model;
  const auto values_bytes = rest;
  try {
    auto header = nlohmann::json::parse(text);
    if (header.contains("__metadata__")) header["__metadata__"].get_to(model.metadata);
    require_version(name, model.metadata);
    header.erase("__metadata__");
    for (const auto& [key, entry] : header.items()) {
      if (entry.at("dtype") != "F32") {
        throw input_error("{}: its tensors must be float32, and {:.80} is not", name, key);
      }
      LoadedTensor& tensor = model.tensors[key];
      entry.at("shape").get_to(tensor.shape);
      std::uint64_t bytes = sizeof(float);
      for (const auto extent : tensor.shape) {
        if (__builtin_mul_overflow(bytes, extent, &bytes)) throw damaged();
      }
      const auto [start, end] = entry.at("data_offsets").get<std::pair<std::uint64_t, std::uint64_t>>();
      if (start > end || end > values_bytes || end - start != bytes || bytes > rest) throw damaged();
      tensor.values.resize(bytes / sizeof(float));
      file.seekg(static_cast<std::streamoff>(sizeof size + size + start));
      read(tensor.values.data(), bytes);
    }
  } catch (const nlohmann::json::exception&) {
    throw damaged();
  }
  return model;
}

}  // namespace paceline::models
