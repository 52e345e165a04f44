#include "data/sharding.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

constexpr double bad_distance = 0.2;

// A sample takes its stratum through the shuffle, since looking that up afterwards would miss the cache each time.
std::vector<Part> piles_of(const Strata& strata, std::uint64_t seed) {
  std::vector<std::pair<std::uint32_t, std::uint32_t>> deck;
  deck.reserve(strata.of.size());
  std::vector<std::size_t> sizes(std::size_t{std::ranges::max(strata.of)} + 1);
  for (const auto stratum : strata.of) {
    deck.emplace_back(deck.size(), stratum);
    ++sizes[stratum];
  }
  if (strata.order == Strata::Order::shuffled) std::ranges::shuffle(deck, std::mt19937_64(seed));
  std::vector<Part> piles(sizes.size());
  for (std::size_t stratum = 0; stratum < sizes.size(); ++stratum) piles[stratum].reserve(sizes[stratum]);
  for (const auto& [sample, stratum] : deck) piles[stratum].push_back(sample);
  return piles;
}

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
  const auto count = strata.of.size();
  require_enough(count, workers);
  const auto piles = piles_of(strata, seed);
  std::vector<Part> parts(workers);
  for (Part& part : parts) part.reserve(count / workers + 1);
  // One count runs through all strata. Starting each at worker 0 would give the low ranks more.
  std::size_t card = 0;
  for (const Part& stratum : piles) {
    if (strata.copies_small && stratum.size() <= workers) {
      for (Part& part : parts) part.insert(part.end(), stratum.begin(), stratum.end());
      continue;
    }
    for (const auto sample : stratum) {
      parts[strata.order == Strata::Order::in_blocks ? card * workers / count : card % workers].push_back(sample);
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
