#pragma once

#include <filesystem>
#include <ostream>

#include "data/sharding.hpp"

/// A split, as docs/reference/formats.md describes it, or strata that were computed elsewhere.
namespace paceline::data {

/// What write_split() starts with.
constexpr std::string_view split_signature = "# paceline-split";

struct Split {
  Strata strata;
  std::vector<Part> parts;  ///< Empty if it has none that fit.
  std::string sharding;     ///< How it was made, if it says.
  std::uint64_t seed = 0;

  /// Its own if it has as many, and otherwise dealt from the strata.
  [[nodiscard]] std::vector<Part> parts_for(std::size_t workers) const;
};

/// `train` are the samples that it deals, and `source_rows` how many their source has.
void write_split(std::ostream& file, const Split& split, const Samples& train, std::size_t source_rows);

/// From a CSV file, a folder of such, or a NumPy array. `seed` is for one that names none. Throws Error, naming the
/// file and row, unless it has a stratum for each of `train`.
[[nodiscard]] Split read_split(const std::filesystem::path& path, const Samples& train, std::size_t source_rows,
                               std::uint64_t seed);

}  // namespace paceline::data
