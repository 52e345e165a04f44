#pragma once

#include <cstdint>

namespace paceline {

/// SplitMix64's, so that neighbouring numbers give unrelated ones. The wire and checkpoints depend on its results.
[[nodiscard]] constexpr std::uint64_t scrambled(std::uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

}  // namespace paceline
