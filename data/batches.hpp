#pragma once

#include <random>

#include "data/dataset.hpp"
#include "data/sharding.hpp"

namespace paceline::data {

/// Normalised samples, as a network takes them.
struct Batch {
  std::vector<float> inputs;
  std::vector<std::uint32_t> labels;

  void fill(const Dataset& dataset, const Samples& samples, std::span<const std::uint32_t> chosen);
};

/// Goes round a worker's part without end, in a new order each time. A batch may straddle two rounds, so all are whole.
class Sampler {
 public:
  Sampler(Part part, std::uint64_t seed, std::uint32_t rank);

  /// Valid until the next call.
  [[nodiscard]] std::span<const std::uint32_t> next(std::size_t count);

 private:
  Part part_;
  std::size_t position_;
  std::mt19937_64 random_;
  Part chosen_;
};

}  // namespace paceline::data
