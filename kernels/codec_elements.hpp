#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/anywhere.hpp"

/// The codecs' twins for a GPU, as in elements.hpp. nvcc reads this file, so it is C++17.
namespace paceline::kernels {

enum class Half : std::uint8_t { bf16, fp16 };

/// Top-k takes every magnitude above these bits, and the first `ties` that have them.
struct Bar {
  std::int32_t bits = 0;
  std::size_t ties = 0;

  /// Call it in order of place.
  [[nodiscard]] PACELINE_ANYWHERE bool admits(std::int32_t size) {
    if (size != bits || ties == 0) return size > bits;
    --ties;
    return true;
  }
};

namespace scalar {

struct Bits {
  using V = std::int32_t;

  PACELINE_ANYWHERE static V all(V value) { return value; }
  PACELINE_ANYWHERE static V add(V a, V b) { return static_cast<V>(static_cast<std::uint32_t>(a) + b); }
  PACELINE_ANYWHERE static V both(V a, V b) { return a & b; }
  PACELINE_ANYWHERE static V either(V a, V b) { return a | b; }
  PACELINE_ANYWHERE static V zero_if_less(V a, V b, V otherwise) { return a < b ? 0 : otherwise; }
  template <int By>
  PACELINE_ANYWHERE static V left(V a) {
    return static_cast<V>(static_cast<std::uint32_t>(a) << By);
  }
  template <int By>
  PACELINE_ANYWHERE static V right(V a) {
    return a >> By;
  }
};

template <class To, class From>
PACELINE_ANYWHERE To same_bits(From from) {
  To to{};
  ::memcpy(&to, &from, sizeof to);
  return to;
}

PACELINE_ANYWHERE inline std::int32_t size_of(float value) { return same_bits<std::int32_t>(value) & 0x7FFFFFFF; }

#define PACELINE_RULE PACELINE_ANYWHERE inline
#include "kernels/codecs_inl.hpp"
#undef PACELINE_RULE

}  // namespace scalar

/// Leaves in each value what its code lacks. Values are finite, and for fp16 their exponents are at most 29 above
/// `exponent`.
template <Half Kind>
struct Narrow {
  float* values = nullptr;
  std::int16_t* codes = nullptr;
  std::int32_t exponent = 0;

  PACELINE_ANYWHERE void operator()(std::size_t at) const {
    auto sent = scalar::same_bits<std::int32_t>(values[at]);
    codes[at] = static_cast<std::int16_t>(scalar::narrowed<Kind>(scalar::Bits(), sent, exponent));
    values[at] -= scalar::same_bits<float>(sent);
  }
};

template <Half Kind>
struct Widen {
  const std::int16_t* codes = nullptr;
  float* values = nullptr;
  std::int32_t exponent = 0;  ///< Up to 223.
  bool adds = false;

  PACELINE_ANYWHERE void operator()(std::size_t at) const {
    const auto value =
        scalar::same_bits<float>(scalar::widened<Kind>(scalar::Bits(), std::int32_t{codes[at]}, exponent));
    values[at] = adds ? values[at] + value : value;
  }
};

/// With an index for each block of `count` finite values. It moves the `wanted` of largest magnitude out, in order of
/// place, and leaves zeros.
struct Sift {
  float* values = nullptr;
  float* taken = nullptr;
  std::uint16_t* places = nullptr;
  std::size_t count = 0;
  std::size_t wanted = 0;

  PACELINE_ANYWHERE void operator()(std::size_t block) const {
    float* own = values + block * count;
    Bar bar = scalar::find_bar(0x7F7FFFFF, wanted, [own, all = count](std::int32_t least) {
      std::size_t reaching = 0;
      for (std::size_t at = 0; at < all; ++at) reaching += scalar::size_of(own[at]) >= least ? 1 : 0;
      return reaching;
    });
    for (std::size_t at = 0, next = block * wanted; at < count; ++at) {
      if (bar.admits(scalar::size_of(own[at]))) take(own, at, next++);
    }
  }

  PACELINE_ANYWHERE void take(float* own, std::size_t at, std::size_t to) const {
    taken[to] = own[at];
    places[to] = static_cast<std::uint16_t>(at);
    own[at] = 0;
  }
};

/// The values that share a scale under int8 and int4.
constexpr std::size_t scale_group = 64;

/// Each group has a scale in bf16 and `bytes` of codes, and the last is filled up with zeros. A code is its multiple of
/// the scale plus `zero`. Under int4, a byte has a value of the group's first half, and above it one of the second.
///
/// A multiple of such a scale is exact, so a fused multiply-add changes no bit.
template <int Bits>
struct IntegerCode {
  static constexpr int zero = 1 << (Bits - 1);
  static constexpr std::size_t bytes = scale_group * Bits / 8;

  /// Rounded up, so that `peak` is in range. It is 0 for values so small that its reciprocal could overflow.
  PACELINE_ANYWHERE static std::uint16_t scale_for(float peak) {
    if (peak < 0x1p-100F) return 0;
    return static_cast<std::uint16_t>((scalar::same_bits<std::uint32_t>(peak / (zero - 1)) + 0xFFFF) >> 16);
  }
  PACELINE_ANYWHERE static float value_of(std::uint16_t scale) {
    return scalar::same_bits<float>(std::uint32_t{scale} << 16);
  }
};

/// With an index for each group of `count` finite values. Leaves in each value what its code lacks.
template <int Bits>
struct Quantise {
  float* values = nullptr;
  std::uint16_t* scales = nullptr;
  std::uint8_t* codes = nullptr;
  std::size_t count = 0;

  PACELINE_ANYWHERE void operator()(std::size_t group) const {
    using Format = IntegerCode<Bits>;
    float* own = values + group * scale_group;
    const std::size_t left = count - group * scale_group;
    float peak = 0;
    for (std::size_t at = 0; at < scale_group && at < left; ++at) peak = ::fmaxf(peak, ::fabsf(own[at]));
    scales[group] = Format::scale_for(peak);
    const float scale = Format::value_of(scales[group]);
    const float reciprocal = scale > 0 ? 1 / scale : 0;
    for (std::size_t at = 0; at < scale_group; ++at) {
      const int multiple = at < left ? static_cast<int>(::rintf(own[at] * reciprocal)) : 0;
      if (at < left) own[at] -= static_cast<float>(multiple) * scale;
      const int code = multiple + Format::zero;
      std::uint8_t& byte = codes[group * Format::bytes + at % Format::bytes];
      byte = static_cast<std::uint8_t>(at < Format::bytes ? code : byte | code << 4);
    }
  }
};

template <int Bits>
struct Dequantise {
  const std::uint16_t* scales = nullptr;
  const std::uint8_t* codes = nullptr;
  float* values = nullptr;
  bool adds = false;

  PACELINE_ANYWHERE void operator()(std::size_t at) const {
    using Format = IntegerCode<Bits>;
    const std::size_t group = at / scale_group;
    const int byte = codes[group * Format::bytes + at % Format::bytes];
    const int code = (at % scale_group < Format::bytes ? byte : byte >> 4) & (2 * Format::zero - 1);
    const float value = static_cast<float>(code - Format::zero) * Format::value_of(scales[group]);
    values[at] = adds ? values[at] + value : value;
  }
};

}  // namespace paceline::kernels
