#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/update.hpp"
#include "runtime/wire/layout.hpp"
#include "transport/arena.hpp"

namespace paceline {

/// Predicts where a shard's weights will be when a reader's push arrives, from a moving mean of what each push has
/// changed. The stored weights are never moved. Chunks are numbered within the shard.
class LookAhead {
 public:
  /// `strength` is Consistency::look_ahead.
  LookAhead(double strength, std::span<const Chunk> chunks)
      : strength_(strength), chunks_(chunks), offsets_{0}, has_moved_(chunks.size()) {
    for (const Chunk& chunk : chunks) offsets_.push_back(offsets_.back() + round_up(chunk.count, 64 / sizeof(float)));
    means_ = Arena::allocate(offsets_.back() * sizeof(float), Sharing::none);
  }

  /// Forgets the past, as at a cut, from which all workers start with the stored weights.
  void restart() { has_moved_.assign(has_moved_.size(), false); }

  /// Where the kernel keeps the mean while it makes an update of so many `pushes`.
  [[nodiscard]] kernels::Trend trend(std::size_t chunk, std::size_t members, std::size_t pushes) {
    if (!has_moved_[chunk]) std::fill_n(mean(chunk), chunks_[chunk].count, 0.0F);
    has_moved_[chunk] = true;
    const auto count = static_cast<double>(pushes);
    const double share = std::min(1.0, count / (span_in_rounds * static_cast<double>(members)));
    return {mean(chunk), static_cast<float>(1 - share), static_cast<float>(share / count)};
  }

  /// Returns false if the stored `weights` are to be read, and otherwise writes the prediction.
  [[nodiscard]] bool predict(std::size_t chunk, std::size_t members, const float* weights, float* to) {
    if (members < 2 || !has_moved_[chunk]) return false;
    const auto pushes_ahead = static_cast<float>(strength_ * static_cast<double>(members - 1));
    for (const Segment& segment : chunks_[chunk].segments) {
      const auto at = segment.offset;
      const std::array<kernels::Term, 2> terms{{{weights + at}, {mean(chunk) + at, pushes_ahead}}};
      if (!std::isfinite(kernels::update(kernels::SumStep{}, {terms, weights + at, to + at, {}, segment.count}))) {
        has_moved_[chunk] = false;
        return false;
      }
    }
    return true;
  }

 private:
  // The mean spans this part of a round. A longer one lags behind the oscillation that staleness causes.
  static constexpr double span_in_rounds = 0.25;

  [[nodiscard]] float* mean(std::size_t chunk) const { return means_->floats() + offsets_[chunk]; }

  double strength_;
  std::span<const Chunk> chunks_;
  std::vector<std::size_t> offsets_;
  std::shared_ptr<Arena> means_;
  std::vector<bool> has_moved_;  // By chunk. Until then its mean counts as 0, whatever its memory holds.
};

}  // namespace paceline
