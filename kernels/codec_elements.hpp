#pragma once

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

}  // namespace paceline::kernels
