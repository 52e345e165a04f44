#pragma once

#include <bit>
#include <cstdint>

/// 16-bit floats to float32, and back to the nearest. Unlike the codecs' conversions, these keep subnormal numbers,
/// infinities and NaN. They select and do not branch, so that the compiler vectorises them.
namespace paceline::kernels {

inline std::uint32_t select_bits(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

struct Bfloat16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static float load(Stored value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }
  static Stored store(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const auto rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return static_cast<Stored>(select_bits((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, rounded));
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Wide = float;
  static constexpr std::uint32_t bias_change = (127 - 15) << 23;
  // In a float of this size, the last bit is worth as much as that of a subnormal float16.
  static constexpr float subnormal_base = 0.5F;
  static constexpr auto subnormal_base_bits = std::bit_cast<std::uint32_t>(subnormal_base);

  static float load(Stored value) {
    const std::uint32_t size = value & 0x7FFFU;
    const auto subnormal = std::bit_cast<float>(subnormal_base_bits + size) - subnormal_base;
    const auto normal = (size << 13) + select_bits(size >= 0x7C00, 2 * bias_change, bias_change);
    const auto bits = select_bits(size < 0x400, std::bit_cast<std::uint32_t>(subnormal), normal);
    return std::bit_cast<float>(bits | (value & 0x8000U) << 16);
  }

  static Stored store(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t size = bits & 0x7FFFFFFF;
    const auto subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(size) + subnormal_base);
    const auto normal = (size - bias_change + 0xFFF + (size >> 13 & 1)) >> 13;
    auto code = select_bits(size < bias_change + (1U << 23), subnormal - subnormal_base_bits, normal);
    code = select_bits(code > 0x7C00, 0x7C00, code);
    return static_cast<Stored>(select_bits(size > 0x7F800000, 0x7E00, code) | (bits >> 16 & 0x8000));
  }
};

}  // namespace paceline::kernels
