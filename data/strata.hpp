#pragma once

#include <string_view>

#include "data/sharding.hpp"

/// The ways to find strata.
namespace paceline::data {

[[nodiscard]] std::span<const std::string_view> sharding_names();
/// Whether it takes a pass over the values. Such strata may differ between kinds of CPU, so a job finds them once.
[[nodiscard]] bool reads_values(std::string_view sharding);

/// What such a sharding does with its strata, which it leaves empty.
[[nodiscard]] Strata manner_of(std::string_view sharding);

/// There are up to `clusters` of them where the values decide. 0 stands for twice the classes.
[[nodiscard]] Strata find_strata(std::string_view sharding, const Samples& samples, const Normalisation& normalisation,
                                 std::size_t clusters, std::uint64_t seed);

/// Splits each class of `part` in two by clustering. The result is by sample, and means nothing outside the part.
[[nodiscard]] std::vector<std::uint32_t> find_subclasses(const Samples& samples, const Normalisation& normalisation,
                                                         Part part, std::uint64_t seed);

}  // namespace paceline::data
