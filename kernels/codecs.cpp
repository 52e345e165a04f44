#include "kernels/codecs.hpp"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/codecs.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace paceline::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Integers = hn::RebindToSigned<Floats>;
using Codes = hn::Rebind<std::int16_t, Floats>;

struct VectorBits {
  using V = hn::Vec<Integers>;

  HWY_INLINE static V all(std::int32_t value) { return hn::Set(Integers(), value); }
  HWY_INLINE static V add(V a, V b) { return hn::Add(a, b); }
  HWY_INLINE static V both(V a, V b) { return hn::And(a, b); }
  HWY_INLINE static V either(V a, V b) { return hn::Or(a, b); }
  HWY_INLINE static V zero_if_less(V a, V b, V otherwise) { return hn::IfThenZeroElse(hn::Lt(a, b), otherwise); }
  template <int By>
  HWY_INLINE static V left(V a) {
    return hn::ShiftLeft<By>(a);
  }
  template <int By>
  HWY_INLINE static V right(V a) {
    return hn::ShiftRight<By>(a);
  }
};

#define PACELINE_RULE HWY_INLINE
#include "kernels/codecs_inl.hpp"
#undef PACELINE_RULE

// Kernels go by value, so that the compiler knows that no store changes them.
template <Half Kind>
HWY_INLINE void narrow(std::size_t count, const Narrow<Kind> kernel) {
  std::size_t at = 0;
  for (; at + hn::Lanes(Floats()) <= count; at += hn::Lanes(Floats())) {
    const auto values = hn::LoadU(Floats(), kernel.values + at);
    auto sent = hn::BitCast(Integers(), values);
    hn::StoreU(hn::DemoteTo(Codes(), narrowed<Kind>(VectorBits(), sent, kernel.exponent)), Codes(), kernel.codes + at);
    hn::StoreU(hn::Sub(values, hn::BitCast(Floats(), sent)), Floats(), kernel.values + at);
  }
  for (; at < count; ++at) kernel(at);
}

template <Half Kind>
HWY_INLINE void widen(std::size_t count, const Widen<Kind> kernel) {
  std::size_t at = 0;
  for (; at + hn::Lanes(Floats()) <= count; at += hn::Lanes(Floats())) {
    const auto codes = hn::PromoteTo(Integers(), hn::LoadU(Codes(), kernel.codes + at));
    auto values = hn::BitCast(Floats(), widened<Kind>(VectorBits(), codes, kernel.exponent));
    if (kernel.adds) values = hn::Add(hn::LoadU(Floats(), kernel.values + at), values);
    hn::StoreU(values, Floats(), kernel.values + at);
  }
  for (; at < count; ++at) kernel(at);
}

void narrow_bf16(std::size_t count, const Narrow<Half::bf16>& kernel) { narrow(count, kernel); }
void narrow_fp16(std::size_t count, const Narrow<Half::fp16>& kernel) { narrow(count, kernel); }
void widen_bf16(std::size_t count, const Widen<Half::bf16>& kernel) { widen(count, kernel); }
void widen_fp16(std::size_t count, const Widen<Half::fp16>& kernel) { widen(count, kernel); }

// The magnitudes that may still be among the largest, and their places. The bisection soon has few left to count.
struct Candidates {
  HWY_INLINE auto sizes_at(std::size_t at) const {
    return hn::And(hn::BitCast(Integers(), hn::LoadU(Floats(), values + at)), VectorBits::all(0x7FFFFFFF));
  }

  HWY_INLINE std::size_t operator()(std::int32_t least) {
    std::size_t reaching = 0;
    std::size_t at = 0;
    for (; at + hn::Lanes(Floats()) <= count; at += hn::Lanes(Floats())) {
      reaching += hn::CountTrue(Integers(), hn::Gt(sizes_at(at), VectorBits::all(least - 1)));
    }
    for (; at < count; ++at) reaching += scalar::size_of(values[at]) >= least ? 1 : 0;
    if (reaching >= wanted && reaching <= count / 3) keep_from(least);
    return reaching;
  }

  // In place after the first time. A store may write a whole vector, but never past the one that was just read.
  HWY_INLINE void keep_from(std::int32_t least) {
    const bool is_first = values != kept;
    std::size_t next = 0;
    std::size_t at = 0;
    for (; at + hn::Lanes(Floats()) <= count; at += hn::Lanes(Floats())) {
      const auto sizes = sizes_at(at);
      const auto stays = hn::Gt(sizes, VectorBits::all(least - 1));
      const auto own = is_first ? hn::Add(hn::Iota(Integers(), 0), VectorBits::all(static_cast<std::int32_t>(at)))
                                : hn::LoadU(Integers(), places + at);
      hn::StoreU(hn::BitCast(Floats(), hn::Compress(sizes, stays)), Floats(), kept + next);
      hn::StoreU(hn::Compress(own, stays), Integers(), places + next);
      next += hn::CountTrue(Integers(), stays);
    }
    for (; at < count; ++at) {
      if (scalar::size_of(values[at]) < least) continue;
      places[next] = is_first ? static_cast<std::int32_t>(at) : places[at];
      kept[next++] = values[at];
    }
    values = kept;
    count = next;
  }

  const float* values;
  std::size_t count;
  std::size_t wanted;
  float* kept;
  std::int32_t* places;
};

void sift(const Sift& shared, float peak, SiftSpace& space) {
  const Sift kernel = shared;
  Candidates candidates{kernel.values, kernel.count, kernel.wanted, space.sizes.data(), space.places.data()};
  Bar bar = find_bar<Candidates&>(scalar::size_of(peak), kernel.wanted, candidates);
  candidates.keep_from(bar.bits);
  for (std::size_t at = 0, taken = 0; taken < kernel.wanted; ++at) {
    if (bar.admits(scalar::size_of(candidates.kept[at]))) kernel.take(kernel.values, candidates.places[at], taken++);
  }
}

}  // namespace paceline::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline::kernels {

HWY_EXPORT(narrow_bf16);
HWY_EXPORT(narrow_fp16);
HWY_EXPORT(widen_bf16);
HWY_EXPORT(widen_fp16);
HWY_EXPORT(sift);

void run_vectors(std::size_t count, const Narrow<Half::bf16>& kernel) {
  HWY_DYNAMIC_DISPATCH(narrow_bf16)(count, kernel);
}
void run_vectors(std::size_t count, const Narrow<Half::fp16>& kernel) {
  HWY_DYNAMIC_DISPATCH(narrow_fp16)(count, kernel);
}
void run_vectors(std::size_t count, const Widen<Half::bf16>& kernel) {
  HWY_DYNAMIC_DISPATCH(widen_bf16)(count, kernel);
}
void run_vectors(std::size_t count, const Widen<Half::fp16>& kernel) {
  HWY_DYNAMIC_DISPATCH(widen_fp16)(count, kernel);
}
void sift_block(const Sift& kernel, float peak, SiftSpace& space) { HWY_DYNAMIC_DISPATCH(sift)(kernel, peak, space); }

}  // namespace paceline::kernels
#endif
