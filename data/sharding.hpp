#pragma once

#include "data/samples.hpp"

namespace paceline::data {

/// All that the dealer needs to know of the samples.
struct Strata {
  enum class Order : std::uint8_t { shuffled, in_turn, in_blocks };

  std::vector<std::uint32_t> of;  ///< By sample, numbered from 0 with few gaps.
  Order order = Order::shuffled;
  bool copies_small = false;  ///< A stratum of no more samples than there are workers goes to each of them.
};

/// Throws Error if a worker would get no sample.
void require_enough(std::size_t samples, std::size_t workers, std::string_view origin = "the data");

/// Deals every sample, so that the parts differ in size by at most one; if they are shuffled, in each stratum too.
/// Throws as require_enough() does.
[[nodiscard]] std::vector<Part> deal(const Strata& strata, std::size_t workers, std::uint64_t seed);

/// The samples of each stratum, in the order that they came.
[[nodiscard]] std::vector<Part> grouped(std::span<const std::uint32_t> samples, std::span<const std::uint32_t> strata);

/// How unlike the whole a part is.
struct Skew {
  /// The share of the part that would have to change its class: the total variation distance.
  double distance = 0;
  /// Far more than the luck of a shuffle explains.
  bool is_bad = false;
};

/// By part. `groups` has each sample's class or cluster.
[[nodiscard]] std::vector<Skew> skews(std::span<const Part> parts, std::span<const std::uint32_t> groups);

}  // namespace paceline::data
