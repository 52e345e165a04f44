#include "data/k_means.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "data/samples.hpp"

namespace paceline::data {
namespace {

constexpr int max_iterations = 150;
// Lloyd's method has settled once no more than one point in so many changes its cluster.
constexpr std::size_t settled = 1000;
// One start often ends in a poor optimum. Several on a few of the points cost little, and the best goes on with all.
constexpr int starts = 4;
constexpr std::size_t trial_points_each = 200;
constexpr std::size_t block_rows = 256;

float squared_distance(std::span<const float> one, std::span<const float> other) {
  return std::transform_reduce(one.begin(), one.end(), other.begin(), 0.0F, std::plus(),
                               [](float a, float b) { return (a - b) * (a - b); });
}

Matrix rows_of(const Matrix& points, const Part& chosen) {
  Matrix result(chosen.size(), points.columns);
  for (std::size_t row = 0; row < chosen.size(); ++row) std::ranges::copy(points[chosen[row]], result[row].begin());
  return result;
}

// k-means++: a point is drawn by its squared distance from the centres so far.
Matrix first_centres(const Matrix& points, std::size_t count, std::mt19937_64& random) {
  Part chosen{static_cast<std::uint32_t>(random() % points.rows)};
  std::vector<float> distances(points.rows, std::numeric_limits<float>::max());
  while (chosen.size() < count) {
    for (std::size_t point = 0; point < points.rows; ++point) {
      distances[point] = std::min(distances[point], squared_distance(points[point], points[chosen.back()]));
    }
    if (std::ranges::max(distances) == 0) break;
    chosen.push_back(std::discrete_distribution<std::uint32_t>(distances.begin(), distances.end())(random));
  }
  return rows_of(points, chosen);
}

// Lloyd's method. Only the points that change their cluster touch the sums. Returns the inertia.
double refine(const Matrix& points, Matrix& centres) {
  std::vector<double> sums(centres.values.size());
  std::vector<double> sizes(centres.rows);
  const auto add = [&](std::size_t point, std::size_t centre, double sign) {
    sizes[centre] += sign;
    for (std::size_t at = 0; at < points.columns; ++at) sums[centre * points.columns + at] += sign * points[point][at];
  };
  std::vector<std::uint32_t> clusters;
  std::size_t moved = points.rows;
  for (int iteration = 0; iteration < max_iterations && moved > points.rows / settled; ++iteration) {
    auto nearest = nearest_centres(points, centres);
    moved = 0;
    for (std::size_t point = 0; point < points.rows; ++point) {
      if (iteration > 0 && clusters[point] == nearest[point]) continue;
      if (iteration > 0) add(point, clusters[point], -1);
      add(point, nearest[point], 1);
      ++moved;
    }
    clusters = std::move(nearest);
    for (std::size_t at = 0; at < sums.size(); ++at) {
      if (const auto size = sizes[at / points.columns]; size > 0) {
        centres.values[at] = static_cast<float>(sums[at] / size);
      }
    }
  }
  double inertia = 0;
  for (std::size_t point = 0; point < points.rows; ++point) {
    inertia += squared_distance(points[point], centres[clusters[point]]);
  }
  return inertia;
}

}  // namespace

// The nearest centre c has the least |c|² − 2 x·c, which is one product for many points.
std::vector<std::uint32_t> nearest_centres(const Matrix& points, const Matrix& centres) {
  Matrix factor(centres.columns, in_whole_blocks(centres.rows));
  std::vector<float> lengths(factor.columns);
  for (std::size_t centre = 0; centre < centres.rows; ++centre) {
    for (std::size_t at = 0; at < centres.columns; ++at) {
      factor[at][centre] = -2 * centres[centre][at];
      lengths[centre] += centres[centre][at] * centres[centre][at];
    }
  }
  std::vector<std::uint32_t> nearest(points.rows);
  Matrix scores(block_rows, factor.columns);
  for (std::size_t first = 0; first < points.rows; first += block_rows) {
    const auto rows = std::min(block_rows, points.rows - first);
    for (std::size_t row = 0; row < rows; ++row) std::ranges::copy(lengths, scores[row].begin());
    add_product(std::span(points.values).subspan(first * points.columns, rows * points.columns), factor,
                std::span(scores.values).first(rows * scores.columns));
    for (std::size_t row = 0; row < rows; ++row) {
      const auto own = scores[row].first(centres.rows);
      nearest[first + row] = static_cast<std::uint32_t>(std::ranges::min_element(own) - own.begin());
    }
  }
  return nearest;
}

Matrix k_means(const Matrix& points, std::size_t count, std::mt19937_64& random) {
  Part chosen;
  std::ranges::sample(every_sample(points.rows), std::back_inserter(chosen),
                      static_cast<std::ptrdiff_t>(trial_points_each * count), random);
  const Matrix few = rows_of(points, chosen);
  Matrix best;
  double least = 0;
  for (int start = 0; start < starts; ++start) {
    Matrix centres = first_centres(few, count, random);
    const double inertia = refine(few, centres);
    if (start > 0 && !(inertia < least)) continue;
    least = inertia;
    best = std::move(centres);
  }
  refine(points, best);
  return best;
}

}  // namespace paceline::data
