#include "data/projection.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace paceline::data {
namespace {

// Directions that so many samples miss hold too little variance to move a cluster.
constexpr std::size_t fitted_samples = 4096;
constexpr int turns = 6;
constexpr std::size_t block_values = std::size_t{1} << 16;
constexpr std::size_t blocks_fetched = 16;

template <class Value>
void normalise(const std::byte* row, const float* factors, const float* shifts, std::span<float> to) {
  const auto* values = reinterpret_cast<const Value*>(row);
  for (std::size_t at = 0; at < to.size(); ++at) to[at] = static_cast<float>(values[at]) * factors[at] - shifts[at];
}

double dot(std::span<const float> one, std::span<const float> other) {
  return std::transform_reduce(one.begin(), one.end(), other.begin(), 0.0, std::plus(), std::multiplies<double>());
}

}  // namespace

Projection::Projection(const Samples& samples, const Normalisation& normalisation, std::size_t count,
                       std::mt19937_64& random)
    : samples_(samples), count_(count), directions_(samples.values.shape.count(), in_whole_blocks(count)) {
  // At random, since even steps could keep time with the order of the classes.
  std::ranges::sample(every_sample(samples.size()), std::back_inserter(fitted_), fitted_samples, random);
  const auto factors = normalisation.factors();
  const auto shifts = normalisation.shifts();
  std::normal_distribution<float> normal;
  for (std::size_t at = 0; at < directions_.rows; ++at) {
    factors_.push_back(factors[at % factors.size()]);
    shifts_.push_back(shifts[at % shifts.size()]);
    for (float& value : directions_[at].first(count)) value = normal(random);
  }
  std::vector<double> sums(shifts_.size());
  scan(fitted_, [&](const Matrix& block, std::size_t /*first*/) {
    for (std::size_t row = 0; row < block.rows; ++row) {
      std::ranges::transform(sums, block[row], sums.begin(), std::plus());
    }
  });
  for (std::size_t at = 0; at < sums.size(); ++at) {
    shifts_[at] += static_cast<float>(sums[at] / static_cast<double>(fitted_.size()));
  }
}

void Projection::scan(std::span<const std::uint32_t> samples,
                      const std::function<void(const Matrix&, std::size_t)>& use) const {
  const auto block_rows = std::max<std::size_t>(block_values / factors_.size() / 8, 1) * 8;
  const auto convert = samples_.values.are_floats ? normalise<float> : normalise<std::uint8_t>;
  Matrix block;
  for (std::size_t first = 0; first < samples.size(); first += block_rows) {
    const auto rest = samples.subspan(first);
    if (first / block_rows % blocks_fetched == 0) {
      samples_.fetch(rest.first(std::min(rest.size(), blocks_fetched * block_rows)));
    }
    if (const auto rows = std::min(block_rows, rest.size()); rows != block.rows) block = Matrix(rows, factors_.size());
    for (std::size_t row = 0; row < block.rows; ++row) {
      convert(samples_.row(rest[row]), factors_.data(), shifts_.data(), block[row]);
    }
    use(block, first);
  }
}

// By Gram and Schmidt. Where the data has fewer dimensions than there are directions, the rest become zero.
void Projection::make_orthonormal() {
  Matrix rows = directions_.transposed();
  for (std::size_t one = 0; one < count_; ++one) {
    const auto direction = rows[one];
    const double before = std::sqrt(dot(direction, direction));
    for (std::size_t step = 0; step < 2 * one; ++step) {  // Twice over, since rounding leaves some of each.
      const auto earlier = rows[step % one];
      const auto overlap = static_cast<float>(dot(direction, earlier));
      for (std::size_t at = 0; at < direction.size(); ++at) direction[at] -= overlap * earlier[at];
    }
    const double length = std::sqrt(dot(direction, direction));
    for (float& value : direction) value = length > 1e-6 * before ? static_cast<float>(value / length) : 0;
  }
  directions_ = rows.transposed();
}

// Subspace iteration: each turn multiplies the directions by the covariance, which is never formed.
void Projection::turn_to_principal() {
  make_orthonormal();
  for (int turn = 0; turn < turns && count_ < directions_.rows; ++turn) {
    Matrix turned(directions_.rows, directions_.columns);
    scan(fitted_, [&](const Matrix& block, std::size_t /*first*/) {
      Matrix projected(block.rows, directions_.columns);
      add_product(block.values, directions_, projected.values);
      add_transposed_product(block, projected, turned);
    });
    directions_ = std::move(turned);
    make_orthonormal();
  }
}

Matrix Projection::of(std::span<const std::uint32_t> samples) const {
  Matrix result(samples.size(), directions_.columns);
  scan(samples, [&](const Matrix& block, std::size_t first) {
    add_product(block.values, directions_,
                std::span(result.values).subspan(first * result.columns, block.rows * result.columns));
  });
  return result;
}

}  // namespace paceline::data
