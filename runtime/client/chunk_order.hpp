#pragma once

#include <algorithm>
#include <numeric>

#include "runtime/wire/layout.hpp"

namespace paceline {

/// The order in which a worker releases a table's chunks. By default it is the layout's.
class ChunkOrder {
 public:
  /// A chunk takes its turn with the last of its tensors. Those that `tensors` lacks come after all that it has.
  void arrange(const Layout& layout, std::span<const std::uint32_t> tensors) {
    std::vector<std::size_t> turn_of_tensor(layout.tensor_offsets.size(), tensors.size());
    for (std::size_t turn = 0; turn < tensors.size(); ++turn) turn_of_tensor[tensors[turn]] = turn;
    std::vector<std::size_t> turn_of_chunk;
    for (const Chunk& chunk : layout.chunks) {
      std::size_t last = 0;
      for (const Segment& segment : chunk.segments) last = std::max(last, turn_of_tensor[segment.tensor]);
      turn_of_chunk.push_back(last);
    }
    chunks_.resize(layout.chunks.size());
    std::iota(chunks_.begin(), chunks_.end(), 0);
    std::ranges::stable_sort(chunks_, {}, [&](std::uint32_t chunk) { return turn_of_chunk[chunk]; });
  }

  [[nodiscard]] std::uint32_t operator[](std::uint32_t turn) const { return chunks_[turn]; }

 private:
  std::vector<std::uint32_t> chunks_;
};

}  // namespace paceline
