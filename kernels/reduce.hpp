#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace paceline::kernels {

enum class DataType : std::uint8_t { f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64, boolean };
enum class ReduceOp : std::uint8_t { sum, mean, product, min, max, bit_and, bit_or, bit_xor };

[[nodiscard]] std::size_t element_bytes(DataType type);
/// Floats have no bitwise operations, and booleans no mean.
[[nodiscard]] bool can_reduce(DataType type, ReduceOp op);

/// Combines `inputs` element by element, from the first to the last. `output` may be one of them.
/// Integers wrap, but their mean is exact and rounded toward zero. 16-bit floats are combined in float32 and rounded
/// once. NaN wins a min or a max.
void reduce(DataType type, ReduceOp op, std::span<const std::byte* const> inputs, std::span<std::byte> output);

}  // namespace paceline::kernels
