#include "kernels/codecs.hpp"

// Highway includes this file again for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/integer_codecs.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace paceline::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using GroupFloats = hn::CappedTag<float, scale_group / 2>;
using GroupIntegers = hn::RebindToSigned<GroupFloats>;
using GroupBytes = hn::Rebind<std::uint8_t, GroupFloats>;

// Returns the codes of one vector of values, and leaves in those what the codes lack.
template <int Bits>
HWY_INLINE auto take_codes(float* values, float scale, float reciprocal) {
  const GroupFloats floats;
  const auto given = hn::LoadU(floats, values);
  const auto multiples = hn::NearestInt(hn::Mul(given, hn::Set(floats, reciprocal)));
  hn::StoreU(hn::Sub(given, hn::Mul(hn::ConvertTo(floats, multiples), hn::Set(floats, scale))), floats, values);
  return hn::Add(multiples, hn::Set(GroupIntegers(), IntegerCode<Bits>::zero));
}

// Kernels go by value, so that the compiler knows that no store changes them.
template <int Bits>
HWY_INLINE void quantise(const Quantise<Bits> kernel) {
  using Format = IntegerCode<Bits>;
  const GroupFloats floats;
  const auto whole_groups = kernel.count / scale_group;
  for (std::size_t group = 0; group < whole_groups; ++group) {
    float* values = kernel.values + group * scale_group;
    auto peaks = hn::Zero(floats);
    for (std::size_t at = 0; at < scale_group; at += hn::Lanes(floats))
      peaks = hn::Max(peaks, hn::Abs(hn::LoadU(floats, values + at)));
    kernel.scales[group] = Format::scale_for(hn::GetLane(hn::MaxOfLanes(floats, peaks)));
    const float scale = Format::value_of(kernel.scales[group]);
    const float reciprocal = scale > 0 ? 1 / scale : 0;
    for (std::size_t at = 0; at < Format::bytes; at += hn::Lanes(floats)) {
      auto codes = take_codes<Bits>(values + at, scale, reciprocal);
      if constexpr (Bits == 4)
        codes = hn::Or(codes, hn::ShiftLeft<4>(take_codes<Bits>(values + Format::bytes + at, scale, reciprocal)));
      hn::StoreU(hn::DemoteTo(GroupBytes(), codes), GroupBytes(), kernel.codes + group * Format::bytes + at);
    }
  }
  if (kernel.count % scale_group != 0) kernel(whole_groups);
}

template <int Bits>
HWY_INLINE void dequantise(std::size_t count, const Dequantise<Bits> kernel) {
  using Format = IntegerCode<Bits>;
  const GroupFloats floats;
  const GroupIntegers integers;
  std::size_t at = 0;
  for (; at + hn::Lanes(floats) <= count; at += hn::Lanes(floats)) {
    const std::size_t group = at / scale_group;
    const std::uint8_t* bytes = kernel.codes + group * Format::bytes + at % Format::bytes;
    auto codes = hn::PromoteTo(integers, hn::LoadU(GroupBytes(), bytes));
    if constexpr (Bits == 4)
      codes = at % scale_group < Format::bytes ? hn::And(codes, hn::Set(integers, 0xF)) : hn::ShiftRight<4>(codes);
    auto values = hn::Mul(hn::ConvertTo(floats, hn::Sub(codes, hn::Set(integers, Format::zero))),
                          hn::Set(floats, Format::value_of(kernel.scales[group])));
    if (kernel.adds) values = hn::Add(hn::LoadU(floats, kernel.values + at), values);
    hn::StoreU(values, floats, kernel.values + at);
  }
  for (; at < count; ++at) kernel(at);
}

void quantise_8(const Quantise<8>& kernel) { quantise(kernel); }
void quantise_4(const Quantise<4>& kernel) { quantise(kernel); }
void dequantise_8(std::size_t count, const Dequantise<8>& kernel) { dequantise(count, kernel); }
void dequantise_4(std::size_t count, const Dequantise<4>& kernel) { dequantise(count, kernel); }

}  // namespace paceline::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline::kernels {

HWY_EXPORT(quantise_8);
HWY_EXPORT(quantise_4);
HWY_EXPORT(dequantise_8);
HWY_EXPORT(dequantise_4);

void run_vectors(const Quantise<8>& kernel) { HWY_DYNAMIC_DISPATCH(quantise_8)(kernel); }
void run_vectors(const Quantise<4>& kernel) { HWY_DYNAMIC_DISPATCH(quantise_4)(kernel); }
void run_vectors(std::size_t count, const Dequantise<8>& kernel) { HWY_DYNAMIC_DISPATCH(dequantise_8)(count, kernel); }
void run_vectors(std::size_t count, const Dequantise<4>& kernel) { HWY_DYNAMIC_DISPATCH(dequantise_4)(count, kernel); }

}  // namespace paceline::kernels
#endif
