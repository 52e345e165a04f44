#pragma once

#include "runtime/wire/layout.hpp"

namespace paceline {

/// Where the owner of chunks keeps their weights.
class WeightStore {
 public:
  [[nodiscard]] virtual const float* weights(std::size_t chunk) const = 0;
  /// Where the chunk's next version is to be written, whole. It may be the same place. What weights() returned before
  /// stays readable until the next call on the store.
  [[nodiscard]] virtual float* next_version(std::size_t chunk) = 0;
  virtual ~WeightStore() = default;
};

/// Chunks that are changed where they lie in a worker's arena, since nobody reads them meanwhile.
class WeightsInPlace final : public WeightStore {
 public:
  WeightsInPlace(std::shared_ptr<Arena> arena, std::vector<Chunk> chunks)
      : arena_(std::move(arena)), chunks_(std::move(chunks)) {}
  [[nodiscard]] const float* weights(std::size_t chunk) const override {
    return arena_->floats() + chunks_[chunk].offset;
  }
  [[nodiscard]] float* next_version(std::size_t chunk) override { return arena_->floats() + chunks_[chunk].offset; }
  /// From now on they lie in a copy of the arena.
  void move_to(std::shared_ptr<Arena> copy) { arena_ = std::move(copy); }

 private:
  std::shared_ptr<Arena> arena_;
  std::vector<Chunk> chunks_;
};

}  // namespace paceline
