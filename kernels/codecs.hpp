#pragma once

#include <vector>

#include "kernels/codec_elements.hpp"

/// The codecs' kernels as vector code, chosen for the processor at run time. Each gives the bits of its twin.
namespace paceline::kernels {

void run_vectors(std::size_t count, const Narrow<Half::bf16>& kernel);
void run_vectors(std::size_t count, const Narrow<Half::fp16>& kernel);
void run_vectors(std::size_t count, const Widen<Half::bf16>& kernel);
void run_vectors(std::size_t count, const Widen<Half::fp16>& kernel);
/// All groups.
void run_vectors(const Quantise<8>& kernel);
void run_vectors(const Quantise<4>& kernel);
void run_vectors(std::size_t count, const Dequantise<8>& kernel);
void run_vectors(std::size_t count, const Dequantise<4>& kernel);

/// To work in, for blocks of up to `count`.
struct SiftSpace {
  explicit SiftSpace(std::size_t count) : sizes(count), places(count) {}

  std::vector<float> sizes;
  std::vector<std::int32_t> places;
};
/// One block, whose largest magnitude is `peak`.
void sift_block(const Sift& kernel, float peak, SiftSpace& space);

/// The one under which `peak` fits fp16 with the most room below it.
[[nodiscard]] inline std::int32_t fp16_exponent(float peak) {
  const auto own = scalar::size_of(peak) >> 23;
  return own > 29 ? own - 29 : 0;
}
constexpr std::int32_t max_fp16_exponent = 223;

}  // namespace paceline::kernels
