#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace paceline::data {

struct IdxArray {
  std::vector<std::size_t> shape;
  std::vector<std::uint8_t> values;
};

/// Reads an IDX file of unsigned bytes, plain or gzip, whatever its name. Throws Error, naming the file.
[[nodiscard]] IdxArray read_idx(const std::filesystem::path& path);

}  // namespace paceline::data
