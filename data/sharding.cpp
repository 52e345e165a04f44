#include "data/sharding.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

constexpr double bad_distance = 0.2;

}  // namespace

void require_enough(std::size_t samples, std::size_t workers, std::string_view origin) {
  if (samples >= workers) return;
  throw input_error("{} has {} training samples, which are too few for {} workers; use fewer workers", origin, samples,
                    workers);
}

std::vector<Part> grouped(std::span<const std::uint32_t> samples, std::span<const std::uint32_t> strata) {
  std::vector<Part> groups;
  for (const auto sample : samples) {
    if (strata[sample] >= groups.size()) groups.resize(std::size_t{strata[sample]} + 1);
    groups[strata[sample]].push_back(sample);
  }
  return groups;
}

std::vector<Part> deal(const Strata& strata, std::size_t workers, std::uint64_t seed) {
  require_enough(strata.of.size(), workers);
  Part deck = every_sample(strata.of.size());
  if (strata.order == Strata::Order::shuffled) std::ranges::shuffle(deck, std::mt19937_64(seed));
  std::vector<Part> parts(workers);
  // One count runs through all strata. Starting each at worker 0 would give the low ranks more.
  std::size_t card = 0;
  for (const Part& stratum : grouped(deck, strata.of)) {
    if (strata.copies_small && stratum.size() <= workers) {
      for (Part& part : parts) part.insert(part.end(), stratum.begin(), stratum.end());
      continue;
    }
    for (const auto sample : stratum) {
      parts[strata.order == Strata::Order::in_blocks ? card * workers / deck.size() : card % workers].push_back(sample);
      ++card;
    }
  }
  return parts;
}

std::vector<Skew> skews(std::span<const Part> parts, std::span<const std::uint32_t> groups) {
  std::vector<double> shares(std::size_t{std::ranges::max(groups)} + 1);
  for (const auto group : groups) shares[group] += 1 / static_cast<double>(groups.size());
  std::vector<Skew> result;
  for (const Part& part : parts) {
    const auto size = static_cast<double>(part.size());
    auto gaps = shares;
    for (const auto sample : part) gaps[groups[sample]] -= 1 / size;
    double distance = 0;
    double by_luck = 0;  // The mean distance of a random part.
    for (std::size_t group = 0; group < shares.size(); ++group) {
      distance += std::abs(gaps[group]) / 2;
      by_luck += std::min(shares[group], std::sqrt(shares[group] / (2 * std::numbers::pi * size)));
    }
    result.push_back({distance, distance > bad_distance + 2 * by_luck});
  }
  return result;
}

}  // namespace paceline::data
