#pragma once

#include <functional>
#include <random>

#include "data/matrix.hpp"
#include "data/samples.hpp"

namespace paceline::data {

/// Maps samples, normalised and centred, onto a few directions. It borrows them.
class Projection {
 public:
  /// Onto `count` directions at random.
  Projection(const Samples& samples, const Normalisation& normalisation, std::size_t count, std::mt19937_64& random);

  /// Turns the directions until they span the principal components. Distances depend on nothing more.
  void turn_to_principal();

  /// A row for each, with zeros in the columns past the directions' count.
  [[nodiscard]] Matrix of(std::span<const std::uint32_t> samples) const;

 private:
  // Calls `use(block, first)` with a few rows of inputs at a time, so that memory does not grow with the samples.
  void scan(std::span<const std::uint32_t> samples, const std::function<void(const Matrix&, std::size_t)>& use) const;
  void make_orthonormal();

  const Samples& samples_;
  Part fitted_;                 // The samples that the mean and the directions come from.
  std::vector<float> factors_;  // By value, as are the shifts.
  std::vector<float> shifts_;
  std::size_t count_;
  Matrix directions_;  // One a column.
};

}  // namespace paceline::data
