#pragma once

#include <cstddef>

namespace paceline {

/// Where the owner of chunks keeps their weights.
class WeightStore {
 public:
  [[nodiscard]] virtual const float* weights(std::size_t chunk) const = 0;
  /// Where the chunk's next version is to be written, whole. It may be the same place. What weights() returned before
  /// stays readable until the next call on the store.
  [[nodiscard]] virtual float* next_version(std::size_t chunk) = 0;

 protected:
  ~WeightStore() = default;
};

}  // namespace paceline
