#include "runtime/partition/look_ahead.hpp"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

// The mean spans this part of a round. A longer one lags behind the oscillation that staleness causes.
constexpr double span_in_rounds = 0.25;

}  // namespace

LookAhead::LookAhead(double strength, std::span<const Chunk> chunks)
    : strength_(strength), chunks_(chunks), offsets_{0}, has_moved_(chunks.size()) {
  for (const Chunk& chunk : chunks) offsets_.push_back(offsets_.back() + round_up(chunk.count, 64 / sizeof(float)));
  means_ = Arena::allocate(offsets_.back() * sizeof(float), Sharing::none);
}

void LookAhead::restart() { has_moved_.assign(has_moved_.size(), false); }

kernels::Trend LookAhead::trend(std::size_t chunk, std::size_t members, std::size_t pushes) {
  if (!has_moved_[chunk]) std::fill_n(mean(chunk), chunks_[chunk].count, 0.0F);
  has_moved_[chunk] = true;
  const auto count = static_cast<double>(pushes);
  const double share = std::min(1.0, count / (span_in_rounds * static_cast<double>(members)));
  return {mean(chunk), static_cast<float>(1 - share), static_cast<float>(share / count)};
}

bool LookAhead::predict(std::size_t chunk, std::size_t members, const float* weights, float* to) {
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

}  // namespace paceline
