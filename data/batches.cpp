#include "data/batches.hpp"

#include <algorithm>
#include <random>

#include "base/errors.hpp"

namespace paceline::data {

namespace {

// SplitMix64's finaliser, so that neighbouring numbers give unrelated ones.
std::uint64_t mixed(std::uint64_t number) {
  number = (number ^ number >> 30) * 0xBF58476D1CE4E5B9;
  number = (number ^ number >> 27) * 0x94D049BB133111EB;
  return number ^ number >> 31;
}

void copy_changed(const Dataset& dataset, Augmentation augmentation, std::uint64_t draw, const std::uint8_t* from,
                  std::uint8_t* to) {
  const auto choices = 2 * augmentation.crop + 1;
  const bool flips = augmentation.flip && draw >> 63 != 0;
  for (std::size_t y = 0; y < dataset.height; ++y) {
    for (std::size_t x = 0; x < dataset.width; ++x, to += dataset.channels) {
      // Before the edge, these wrap round to far beyond it.
      const auto from_y = y + draw % choices - augmentation.crop;
      const auto from_x = (flips ? dataset.width - 1 - x : x) + draw / choices % choices - augmentation.crop;
      const bool inside = from_y < dataset.height && from_x < dataset.width;
      for (std::size_t channel = 0; channel < dataset.channels; ++channel) {
        to[channel] = inside ? from[(from_y * dataset.width + from_x) * dataset.channels + channel] : 0;
      }
    }
  }
}

}  // namespace

void gather(const Dataset& dataset, const Samples& from, const Draw& draw, Augmentation augmentation,
            std::span<std::uint8_t> pixels, std::span<std::uint32_t> labels) {
  const auto values = dataset.sample_values();
  check(draw.samples.size() <= labels.size() && pixels.size() == labels.size() * values, "the samples fit the batch");
  for (std::size_t row = 0; row < draw.samples.size(); ++row) {
    const auto* image = &from.pixels[draw.samples[row] * values];
    if (augmentation.crop > 0 || augmentation.flip) {
      copy_changed(dataset, augmentation, mixed(draw.seed + row), image, &pixels[row * values]);
    } else {
      std::copy_n(image, values, &pixels[row * values]);
    }
    labels[row] = from.labels[draw.samples[row]];
  }
}

Sampler::Sampler(Part part, std::uint64_t seed, std::uint32_t rank, std::uint64_t drawn)
    : part_(std::move(part)), seed_(seed), rank_(rank), round_(drawn / part_.size()), position_(drawn % part_.size()) {
  shuffle();
}

void Sampler::shuffle() {
  std::seed_seq words{seed_, seed_ >> 32, std::uint64_t{rank_}, round_};
  order_ = part_;
  std::mt19937_64 random(words);
  std::ranges::shuffle(order_, random);
  round_seed_ = random();
}

const Draw& Sampler::next(std::size_t count) {
  draw_.samples.clear();
  while (draw_.samples.size() < count) {
    if (position_ == part_.size()) {
      ++round_;
      shuffle();
      position_ = 0;
    }
    if (draw_.samples.empty()) draw_.seed = round_seed_ + position_;
    draw_.samples.push_back(order_[position_++]);
  }
  return draw_;
}

}  // namespace paceline::data
