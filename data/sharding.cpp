#include "data/sharding.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

#include "base/errors.hpp"

namespace paceline::data {

std::span<const std::string_view> sharding_names() {
  static constexpr std::array<std::string_view, 2> names{"random", "stratified"};
  return names;
}

void require_enough(std::size_t samples, std::size_t workers) {
  if (samples >= workers) return;
  throw input_error("{} training samples are too few for {} workers; use fewer workers", samples, workers);
}

std::vector<Part> deal(std::span<const std::uint32_t> labels, std::string_view sharding, std::size_t workers,
                       std::uint64_t seed) {
  check(std::ranges::count(sharding_names(), sharding) == 1, "the sharding's name was checked");
  require_enough(labels.size(), workers);
  Part deck(labels.size());
  std::iota(deck.begin(), deck.end(), 0U);
  std::ranges::shuffle(deck, std::mt19937_64(seed));
  if (sharding == "stratified")
    std::ranges::stable_sort(deck, {}, [&](std::uint32_t sample) { return labels[sample]; });
  // One count runs through all classes. Starting each class at worker 0 would give the low ranks more.
  std::vector<Part> parts(workers);
  for (std::size_t card = 0; card < deck.size(); ++card) parts[card % workers].push_back(deck[card]);
  return parts;
}

}  // namespace paceline::data
