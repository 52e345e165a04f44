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
  ChunkStore(std::size_t chunks, std::size_t chunk_bytes, std::size_t pins)
      : stride_(round_up(chunk_bytes, 64)), current_(chunks) {
    allow_pins(pins);
    for (Buffer& buffer : current_) buffer = pin_spare();
  }

  /// Raises that limit, if it is lower.
  void allow_pins(std::size_t pins) {
    // Each buffer that is neither current nor spare is held by a pin, so as many spares as pins always suffice.
    const auto before = buffers_.size();
    const auto wanted = current_.size() + pins;
    if (wanted <= before) return;
    const auto arena = arenas_.emplace_back(Arena::allocate((wanted - before) * stride_, Sharing::none));
    for (std::size_t i = 0; i < wanted - before; ++i) buffers_.push_back(arena->span().subspan(i * stride_, stride_));
    holders_.resize(wanted);
    spares_.reserve(wanted);
    for (auto buffer = wanted; buffer-- > before;) spares_.push_back(static_cast<Buffer>(buffer));
  }

  [[nodiscard]] const float* weights(std::size_t chunk) const override { return floats(current_[chunk]); }
  /// The chunk's own buffer, unless that is pinned.
  [[nodiscard]] float* next_version(std::size_t chunk) override {
    if (holders_[current_[chunk]] > 1) unpin(std::exchange(current_[chunk], pin_spare()));
    return floats(current_[chunk]);
  }

  [[nodiscard]] Buffer pin(std::size_t chunk) {
    ++holders_[current_[chunk]];
    return current_[chunk];
  }
  /// A buffer that belongs to no chunk.
  [[nodiscard]] Buffer pin_spare() {
    check(!spares_.empty(), "there is a spare for every pin");
    const Buffer buffer = spares_.back();
    spares_.pop_back();
    holders_[buffer] = 1;
    return buffer;
  }

  void unpin(Buffer buffer) {
    if (--holders_[buffer] == 0) spares_.push_back(buffer);
  }

  [[nodiscard]] const std::vector<std::shared_ptr<Arena>>& arenas() const { return arenas_; }
  [[nodiscard]] float* floats(Buffer buffer) const { return reinterpret_cast<float*>(span(buffer, 0).data); }
  [[nodiscard]] LocalSpan span(Buffer buffer, std::size_t bytes) const { return buffers_[buffer].subspan(0, bytes); }

 private:
  std::size_t stride_;
  std::vector<std::shared_ptr<Arena>> arenas_;
  std::vector<LocalSpan> buffers_;
  std::vector<Buffer> current_;
  std::vector<std::uint32_t> holders_;  // Pins, plus one while it is a chunk's current version.
  std::vector<Buffer> spares_;
};

}  // namespace paceline
