#pragma once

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
  LookAhead(double strength, std::span<const Chunk> chunks);

  /// Forgets the past, as at a cut, from which all workers start with the stored weights.
  void restart();

  /// Where the kernel keeps the mean while it makes an update of so many `pushes`.
  [[nodiscard]] kernels::Trend trend(std::size_t chunk, std::size_t members, std::size_t pushes);

  /// Returns false if the stored `weights` are to be read, and otherwise writes the prediction.
  [[nodiscard]] bool predict(std::size_t chunk, std::size_t members, const float* weights, float* to);

 private:
  [[nodiscard]] float* mean(std::size_t chunk) const { return means_->floats() + offsets_[chunk]; }

  double strength_;
  std::span<const Chunk> chunks_;
  std::vector<std::size_t> offsets_;
  std::shared_ptr<Arena> means_;
  std::vector<bool> has_moved_;  // By chunk. Until then its mean counts as 0, whatever its memory holds.
};

}  // namespace paceline
