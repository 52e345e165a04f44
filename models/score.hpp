#pragma once

#include <cstdint>

namespace paceline::models {

/// Sums over samples.
struct Score {
  double loss = 0;
  std::uint64_t correct = 0;
  std::uint64_t samples = 0;

  Score& operator+=(const Score& other) {
    loss += other.loss;
    correct += other.correct;
    samples += other.samples;
    return *this;
  }
};

}  // namespace paceline::models
