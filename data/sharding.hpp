#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace paceline::data {

/// The numbers of a worker's samples.
using Part = std::vector<std::uint32_t>;

[[nodiscard]] std::span<const std::string_view> sharding_names();

/// Throws Error if a worker would get no sample.
void require_enough(std::size_t samples, std::size_t workers);

/// Deals every sample to one worker, so that the parts differ in size by at most one; with "stratified", in each class
/// too. Throws as require_enough() does.
[[nodiscard]] std::vector<Part> deal(std::span<const std::uint32_t> labels, std::string_view sharding,
                                     std::size_t workers, std::uint64_t seed);

}  // namespace paceline::data
