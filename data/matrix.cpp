#include "data/matrix.hpp"

#include "base/errors.hpp"

// Highway includes this file again for each instruction set. A linear algebra library would be built for the oldest
// CPU.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "data/matrix.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace paceline::data::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Element (row, k) of the left factor is left[row * row_step + k * k_step].
void multiply_on_target(const float* left, std::size_t row_step, std::size_t k_step, const Matrix& right, float* sum,
                        std::size_t rows) {
  const hn::CappedTag<float, column_block> d;
  const auto columns = right.columns;
  for (std::size_t row = 0; row < rows;) {
    const bool takes_eight = rows - row >= 8;  // Enough sums at once to hide the latency of each.
    for (std::size_t column = 0; column < columns; column += hn::Lanes(d)) {
      float* to = sum + row * columns + column;
      const float* from = left + row * row_step;
      const float* factor = right.values.data() + column;
      auto s0 = hn::Zero(d), s1 = s0, s2 = s0, s3 = s0, s4 = s0, s5 = s0, s6 = s0, s7 = s0;
      for (std::size_t k = 0; k < right.rows; ++k, from += k_step, factor += columns) {
        const auto v = hn::LoadU(d, factor);
        s0 = hn::MulAdd(hn::Set(d, from[0]), v, s0);
        if (!takes_eight) continue;
        s1 = hn::MulAdd(hn::Set(d, from[row_step]), v, s1);
        s2 = hn::MulAdd(hn::Set(d, from[2 * row_step]), v, s2);
        s3 = hn::MulAdd(hn::Set(d, from[3 * row_step]), v, s3);
        s4 = hn::MulAdd(hn::Set(d, from[4 * row_step]), v, s4);
        s5 = hn::MulAdd(hn::Set(d, from[5 * row_step]), v, s5);
        s6 = hn::MulAdd(hn::Set(d, from[6 * row_step]), v, s6);
        s7 = hn::MulAdd(hn::Set(d, from[7 * row_step]), v, s7);
      }
      hn::StoreU(hn::Add(hn::LoadU(d, to), s0), d, to);
      if (!takes_eight) continue;
      for (const auto& s : {s1, s2, s3, s4, s5, s6, s7}) {
        to += columns;
        hn::StoreU(hn::Add(hn::LoadU(d, to), s), d, to);
      }
    }
    row += takes_eight ? 8 : 1;
  }
}

}  // namespace paceline::data::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline::data {

HWY_EXPORT(multiply_on_target);

Matrix Matrix::transposed() const {
  Matrix result(columns, rows);
  for (std::size_t row = 0; row < rows; ++row) {
    for (std::size_t column = 0; column < columns; ++column) result[column][row] = (*this)[row][column];
  }
  return result;
}

void add_product(std::span<const float> left, const Matrix& right, std::span<float> sum) {
  const auto rows = left.size() / right.rows;
  check(right.columns % column_block == 0 && sum.size() == rows * right.columns, "the factors fit");
  HWY_DYNAMIC_DISPATCH(multiply_on_target)(left.data(), right.rows, 1, right, sum.data(), rows);
}

void add_transposed_product(const Matrix& left, const Matrix& right, Matrix& sum) {
  check(right.columns % column_block == 0 && left.rows == right.rows && sum.rows == left.columns &&
            sum.columns == right.columns,
        "the factors fit");
  HWY_DYNAMIC_DISPATCH(multiply_on_target)(left.values.data(), 1, left.columns, right, sum.values.data(), sum.rows);
}

}  // namespace paceline::data
#endif
