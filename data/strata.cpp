#include "data/strata.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "base/errors.hpp"
#include "data/k_means.hpp"
#include "data/projection.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t components = 48;
constexpr std::size_t max_default_clusters = 256;
// The centres come from at most so many samples, which take 24 MiB. It is also how many are projected at a time.
constexpr std::size_t held_samples = std::size_t{1} << 17;

template <class Find>
std::vector<std::uint32_t> by_pieces(const Projection& projection, std::span<const std::uint32_t> samples, Find find) {
  std::vector<std::uint32_t> strata;
  for (std::size_t first = 0; first < samples.size(); first += held_samples) {
    const auto found = find(projection.of(samples.subspan(first, std::min(held_samples, samples.size() - first))));
    strata.insert(strata.end(), found.begin(), found.end());
  }
  return strata;
}

Projection principal_components(const Samples& samples, const Normalisation& normalisation, std::mt19937_64& random) {
  Projection projection(samples, normalisation, std::min(components, samples.values.shape.count()), random);
  projection.turn_to_principal();
  return projection;
}

std::vector<std::uint32_t> cluster(const Projection& projection, const Part& samples, std::size_t count,
                                   std::mt19937_64& random) {
  Part held;
  std::ranges::sample(samples, std::back_inserter(held), held_samples, random);
  Matrix points = projection.of(held);
  const Matrix centres = k_means(points, count, random);
  if (held.size() == samples.size()) return nearest_centres(points, centres);
  points = {};
  return by_pieces(projection, samples, [&](const Matrix& piece) { return nearest_centres(piece, centres); });
}

// A bit for the side of each hyperplane that a point lies on, so near points tend to share a bucket.
std::vector<std::uint32_t> buckets_of(const Matrix& points) {
  std::vector<std::uint32_t> buckets(points.rows);
  for (std::size_t point = 0; point < points.rows; ++point) {
    for (std::size_t bit = 0; bit < points.columns; ++bit) buckets[point] |= (points[point][bit] > 0 ? 1U : 0U) << bit;
  }
  return buckets;
}

}  // namespace

std::span<const std::string_view> sharding_names() {
  static constexpr std::array<std::string_view, 6> names{"contiguous", "modulo", "random",
                                                         "stratified", "hashed", "distribution-aware"};
  return names;
}

bool reads_values(std::string_view sharding) { return sharding == "hashed" || sharding == "distribution-aware"; }

Strata manner_of(std::string_view sharding) {
  if (sharding == "contiguous") return {.order = Strata::Order::in_blocks};
  if (sharding == "modulo") return {.order = Strata::Order::in_turn};
  return {.copies_small = sharding == "distribution-aware"};
}

Strata find_strata(std::string_view sharding, const Samples& samples, const Normalisation& normalisation,
                   std::size_t clusters, std::uint64_t seed) {
  check(std::ranges::count(sharding_names(), sharding) == 1, "the sharding's name was checked");
  Strata strata = manner_of(sharding);
  if (!reads_values(sharding)) {
    strata.of = sharding == "stratified" ? samples.labels : Part(samples.size());
    return strata;
  }
  if (samples.values.remote) {
    strata.of = samples.values.remote->find_strata(sharding, clusters, seed);
    return strata;
  }
  const Part all = every_sample(samples.size());
  if (clusters == 0) {
    const auto classes = grouped(all, samples.labels);
    const auto present = classes.size() - static_cast<std::size_t>(std::ranges::count(classes, Part()));
    clusters = std::min(2 * present, max_default_clusters);
  }
  std::mt19937_64 random(seed);
  if (sharding == "hashed") {
    const auto bits = std::clamp<std::size_t>(std::bit_width(clusters - 1), 1, column_block);
    strata.of = by_pieces(Projection(samples, normalisation, bits, random), all, buckets_of);
  } else {
    strata.of = cluster(principal_components(samples, normalisation, random), all, clusters, random);
  }
  return strata;
}

std::vector<std::uint32_t> find_subclasses(const Samples& samples, const Normalisation& normalisation, Part part,
                                           std::uint64_t seed) {
  if (samples.values.remote) return samples.values.remote->find_subclasses(part, seed);
  std::ranges::sort(part);
  const Samples own = samples.subset(part);
  std::mt19937_64 random(seed);
  const Projection projection = principal_components(own, normalisation, random);
  std::vector<std::uint32_t> subclasses(samples.size());
  for (const Part& members : grouped(every_sample(own.size()), own.labels)) {
    if (members.empty()) continue;
    const auto halves = cluster(projection, members, 2, random);
    for (std::size_t at = 0; at < members.size(); ++at) {
      subclasses[part[members[at]]] = 2 * own.labels[members[at]] + halves[at];
    }
  }
  return subclasses;
}

}  // namespace paceline::data
