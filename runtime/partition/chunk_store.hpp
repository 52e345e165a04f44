#pragma once

#include <memory>
#include <vector>

#include "runtime/partition/weight_store.hpp"
#include "transport/arena.hpp"

namespace paceline {

/// A shard's weights: one buffer for each chunk, and a bounded number of spares. A reply pins the buffer that it reads,
/// and an update to a pinned chunk goes into a spare, so a reader never delays one or sees it half done.
class ChunkStore final : public WeightStore {
 public:
  using Buffer = std::uint32_t;

  /// `pins` is the most that can be held at a time.
  ChunkStore(std::size_t chunks, std::size_t chunk_bytes, std::size_t pins);
  /// Raises that limit, if it is lower.
  void allow_pins(std::size_t pins);

  [[nodiscard]] const float* weights(std::size_t chunk) const override { return floats(current_[chunk]); }
  /// The chunk's own buffer, unless that is pinned.
  [[nodiscard]] float* next_version(std::size_t chunk) override;

  [[nodiscard]] Buffer pin(std::size_t chunk);
  /// A buffer that belongs to no chunk.
  [[nodiscard]] Buffer pin_spare();
  void unpin(Buffer buffer);

  [[nodiscard]] const std::vector<std::shared_ptr<Arena>>& arenas() const { return arenas_; }
  [[nodiscard]] float* floats(Buffer buffer) const { return reinterpret_cast<float*>(span(buffer, 0).data); }
  [[nodiscard]] LocalSpan span(Buffer buffer, std::size_t bytes) const;

 private:
  std::size_t stride_;
  std::vector<std::shared_ptr<Arena>> arenas_;
  std::vector<LocalSpan> buffers_;
  std::vector<Buffer> current_;
  std::vector<std::uint32_t> holders_;  // Pins, plus one while it is a chunk's current version.
  std::vector<Buffer> spares_;
};

}  // namespace paceline
