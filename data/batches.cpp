#include "data/batches.hpp"

#include <algorithm>
#include <random>

namespace paceline::data {

void Batch::fill(const Dataset& dataset, const Samples& samples, std::span<const std::uint32_t> chosen) {
  const auto values = dataset.sample_values();
  const auto scale = static_cast<float>(1 / (255 * dataset.deviation));
  const auto shift = static_cast<float>(dataset.mean / dataset.deviation);
  inputs.resize(chosen.size() * values);
  labels.resize(chosen.size());
  for (std::size_t row = 0; row < chosen.size(); ++row) {
    const auto* pixels = samples.pixels.data() + chosen[row] * values;
    std::transform(pixels, pixels + values, inputs.data() + row * values,
                   [=](std::uint8_t pixel) { return static_cast<float>(pixel) * scale - shift; });
    labels[row] = samples.labels[chosen[row]];
  }
}

Sampler::Sampler(Part part, std::uint64_t seed, std::uint32_t rank, std::uint64_t drawn)
    : part_(std::move(part)), seed_(seed), rank_(rank), round_(drawn / part_.size()), position_(drawn % part_.size()) {
  shuffle();
}

void Sampler::shuffle() {
  std::seed_seq words{seed_, seed_ >> 32, std::uint64_t{rank_}, round_};
  order_ = part_;
  std::ranges::shuffle(order_, std::mt19937_64(words));
}

std::span<const std::uint32_t> Sampler::next(std::size_t count) {
  chosen_.clear();
  while (chosen_.size() < count) {
    if (position_ == part_.size()) {
      ++round_;
      shuffle();
      position_ = 0;
    }
    chosen_.push_back(order_[position_++]);
  }
  return chosen_;
}

}  // namespace paceline::data
