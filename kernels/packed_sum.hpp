#pragma once

#include "kernels/reduce.hpp"
#include "kernels/update.hpp"

namespace paceline::kernels {

/// The weighted sum of arrays in which each of `count` floats holds two values of `type`, which is f16 or bf16. It has
/// the bits of SumStep on the same values in float32, rounded once. `to` may be one of the terms.
void sum_packed(DataType type, std::span<const Term> terms, float* to, std::size_t count);

}  // namespace paceline::kernels
