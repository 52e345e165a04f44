#pragma once

#include <cstdint>
#include <random>

#include "data/matrix.hpp"

namespace paceline::data {

/// At most `count` centres, one a row; fewer if there are fewer distinct points.
[[nodiscard]] Matrix k_means(const Matrix& points, std::size_t count, std::mt19937_64& random);

/// For each point, the number of its nearest centre.
[[nodiscard]] std::vector<std::uint32_t> nearest_centres(const Matrix& points, const Matrix& centres);

}  // namespace paceline::data
