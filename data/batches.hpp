#pragma once

#include "data/dataset.hpp"
#include "data/sharding.hpp"

namespace paceline::data {

/// Random changes to training images.
struct Augmentation {
  std::size_t crop = 0;  ///< An image moves by up to so many pixels each way, and black fills the gap.
  bool flip = false;     ///< Half are mirrored left to right.
};

/// The samples of one batch.
struct Draw {
  Part samples;
  std::uint64_t seed = 0;  ///< Of their augmentation.
};

/// Copies the samples to the start of `pixels` and `labels`.
void gather(const Dataset& dataset, const Samples& from, const Draw& draw, Augmentation augmentation,
            std::span<std::uint8_t> pixels, std::span<std::uint32_t> labels);

/// Goes round a worker's part without end, in a new order each time. A batch may straddle two rounds, so all are whole.
class Sampler {
 public:
  /// It goes on as one would that had drawn `drawn` samples, so a count is all that a checkpoint needs of it.
  Sampler(Part part, std::uint64_t seed, std::uint32_t rank, std::uint64_t drawn = 0);

  /// Valid until the next call.
  [[nodiscard]] const Draw& next(std::size_t count);
  [[nodiscard]] const Draw& last() const { return draw_; }

 private:
  void shuffle();

  Part part_;
  std::uint64_t seed_;
  std::uint32_t rank_;
  std::uint64_t round_;
  std::size_t position_;
  Part order_;
  std::uint64_t round_seed_ = 0;
  Draw draw_;
};

}  // namespace paceline::data
