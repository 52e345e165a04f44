#include "kernels/update.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "kernels/denormals.hpp"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/update.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace paceline::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// As integers, magnitudes keep their order and NaN is above infinity, so one maximum finds both.
template <class D, class Bits>
HWY_INLINE void note_peak(D /*d*/, hn::Vec<D> values, Bits& highest) {
  highest = hn::Max(highest, hn::BitCast(hn::RebindToSigned<D>(), hn::Abs(values)));
}

// The lanes of one step of a pass.
template <class D>
struct Place {
  using V = hn::Vec<D>;

  HWY_INLINE static V all(float value) { return hn::Set(D(), value); }
  HWY_INLINE static V add(V a, V b) { return hn::Add(a, b); }
  HWY_INLINE static V sub(V a, V b) { return hn::Sub(a, b); }
  HWY_INLINE static V mul(V a, V b) { return hn::Mul(a, b); }
  HWY_INLINE static V div(V a, V b) { return hn::Div(a, b); }
  HWY_INLINE static V root(V a) { return hn::Sqrt(a); }
  HWY_INLINE static V mul_add(V a, V b, V c) { return hn::MulAdd(a, b, c); }
  HWY_INLINE static V mul_sub(V a, V b, V c) { return hn::MulSub(a, b, c); }
  [[nodiscard]] HWY_INLINE V load(const float* from) const { return hn::LoadU(D(), from + at); }
  HWY_INLINE void store(V values, float* to) const {
    hn::StoreU(values, D(), to + at);
    note_peak(D(), values, highest);
  }

  std::size_t at;
  hn::Vec<hn::RebindToSigned<D>>& highest;
};

#define PACELINE_RULE HWY_INLINE
#include "kernels/rules_inl.hpp"
#undef PACELINE_RULE

// Takes its arguments by value, so that the compiler knows that no store changes them.
template <bool HasTrend, class D, class Step, class Terms>
std::int32_t update_range(D d, const Step step, const Operands operands, const Terms later_terms, std::size_t begin,
                          std::size_t end) {
  const hn::RebindToSigned<D> bits;
  auto highest = hn::Zero(bits);
  const Term first = operands.terms.front();
  for (std::size_t at = begin; at < end; at += hn::Lanes(d)) {
    const Place<D> place{at, highest};
    auto g = hn::Mul(place.all(first.weight), place.load(first.values));
    for (const Term& term : later_terms) g = hn::MulAdd(place.all(term.weight), place.load(term.values), g);
    const auto w = place.load(operands.weights);
    const auto next = apply(step, place, w, g, operands.state[0], operands.state[1]);
    place.store(next, operands.new_weights);
    if constexpr (HasTrend) {
      const Trend& trend = operands.trend;
      const auto kept = hn::Mul(place.all(trend.keep), place.load(trend.values));
      hn::StoreU(hn::MulAdd(place.all(trend.weight), hn::Sub(next, w), kept), d, trend.values + at);
    }
  }
  return hn::GetLane(hn::MaxOfLanes(bits, highest));
}

// With a fixed number of terms, the compiler takes the rule's branches out of the loop. Left in, they can halve its
// speed, depending on where the linker puts it.
template <bool HasTrend, class Step>
std::int32_t update_vectors(const Step& step, const Operands& operands, std::size_t end) {
  const hn::ScalableTag<float> d;
  const auto later_terms = operands.terms.subspan(1);
  if (later_terms.empty()) return update_range<HasTrend>(d, step, operands, std::array<Term, 0>(), 0, end);
  if (later_terms.size() == 1) return update_range<HasTrend>(d, step, operands, std::array{later_terms[0]}, 0, end);
  return update_range<HasTrend>(d, step, operands, later_terms, 0, end);
}

template <bool HasTrend, class Step>
float update_all(const Step& step, const Operands& operands) {
  const auto whole = operands.count - operands.count % hn::Lanes(hn::ScalableTag<float>());
  const auto tail_peak = update_range<HasTrend>(hn::CappedTag<float, 1>(), step, operands, operands.terms.subspan(1),
                                                whole, operands.count);
  return std::bit_cast<float>(std::max(update_vectors<HasTrend>(step, operands, whole), tail_peak));
}

template <class Step>
float update_all(const Step& step, const Operands& operands) {
  return operands.trend.values != nullptr ? update_all<true>(step, operands) : update_all<false>(step, operands);
}

float update_on_target(const UpdateStep& step, const Operands& operands) {
  if (const auto* sum = std::get_if<SumStep>(&step)) return update_all(*sum, operands);
  if (const auto* add = std::get_if<AddStep>(&step)) return update_all(*add, operands);
  [[maybe_unused]] const FlushDenormals flush;
  if (const auto* sgd = std::get_if<SgdStep>(&step)) return update_all(*sgd, operands);
  if (const auto* adam = std::get_if<AdamStep>(&step)) return update_all(*adam, operands);
  return update_all(std::get<AdaGradStep>(step), operands);
}

template <class D>
std::int32_t peak_of_range(D d, const float* values, std::size_t begin, std::size_t end) {
  const hn::RebindToSigned<D> bits;
  auto highest = hn::Zero(bits);
  for (std::size_t at = begin; at < end; at += hn::Lanes(d)) note_peak(d, hn::LoadU(d, values + at), highest);
  return hn::GetLane(hn::MaxOfLanes(bits, highest));
}

float peak_on_target(const float* values, std::size_t count) {
  const hn::ScalableTag<float> d;
  const auto whole = count - count % hn::Lanes(d);
  return std::bit_cast<float>(
      std::max(peak_of_range(d, values, 0, whole), peak_of_range(hn::CappedTag<float, 1>(), values, whole, count)));
}

const char* name_of_target() { return hwy::TargetName(HWY_TARGET); }

}  // namespace paceline::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline::kernels {

HWY_EXPORT(update_on_target);
HWY_EXPORT(peak_on_target);
HWY_EXPORT(name_of_target);

float update(const UpdateStep& step, const Operands& operands) {
  return HWY_DYNAMIC_DISPATCH(update_on_target)(step, operands);
}

float peak(std::span<const float> values) { return HWY_DYNAMIC_DISPATCH(peak_on_target)(values.data(), values.size()); }

std::string_view vector_target() { return HWY_DYNAMIC_DISPATCH(name_of_target)(); }

}  // namespace paceline::kernels
#endif
