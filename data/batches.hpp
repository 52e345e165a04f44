#pragma once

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
  /// It goes on as one would that had drawn `drawn` samples, so a count is all that a checkpoint needs of it.
  Sampler(Part part, std::uint64_t seed, std::uint32_t rank, std::uint64_t drawn = 0);

  /// Valid until the next call.
  [[nodiscard]] std::span<const std::uint32_t> next(std::size_t count);

 private:
  void shuffle();

  Part part_;
  std::uint64_t seed_;
  std::uint32_t rank_;
  std::uint64_t round_;
  std::size_t position_;
  Part order_;
  Part chosen_;
};

}  // namespace paceline::data
