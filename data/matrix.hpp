#pragma once

#include <cstddef>
#include <span>
#include <vector>

namespace paceline::data {

/// Row after row.
struct Matrix {
  Matrix() = default;
  Matrix(std::size_t row_count, std::size_t column_count)
      : rows(row_count), columns(column_count), values(row_count * column_count) {}

  [[nodiscard]] std::span<float> operator[](std::size_t row) { return {values.data() + row * columns, columns}; }
  [[nodiscard]] std::span<const float> operator[](std::size_t row) const {
    return {values.data() + row * columns, columns};
  }
  [[nodiscard]] Matrix transposed() const;

  std::size_t rows = 0;
  std::size_t columns = 0;
  std::vector<float> values;
};

/// The right factor of a product has a multiple of so many columns, so that any CPU's vectors divide them.
constexpr std::size_t column_block = 16;
constexpr std::size_t in_whole_blocks(std::size_t columns) {
  return (columns + column_block - 1) / column_block * column_block;
}

/// Adds `left × right` to `sum`. `left` and `sum` are whole rows of matrices of the fitting widths.
void add_product(std::span<const float> left, const Matrix& right, std::span<float> sum);
/// Adds `leftᵀ × right` to `sum`.
void add_transposed_product(const Matrix& left, const Matrix& right, Matrix& sum);

}  // namespace paceline::data
