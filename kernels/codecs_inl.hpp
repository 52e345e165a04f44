// The arithmetic of the codecs, for every processor and for the GPU. It is included as rules_inl.hpp is.
//
// `b` has the operations on the bits of floats, as signed integers. Integers round alike everywhere.

/// Returns the code, and leaves in `bits` what that stands for: the nearest, and on a tie the even. fp16 takes
/// `exponent` off a float's, and gives 0 for what is then subnormal.
template <Half Kind, class B, class V>
PACELINE_RULE V narrowed(B b, V& bits, std::int32_t exponent) {
  constexpr int dropped = Kind == Half::bf16 ? 16 : 13;
  const V odd = b.both(b.template right<dropped>(bits), b.all(1));
  bits = b.both(b.add(b.add(bits, odd), b.all((1 << (dropped - 1)) - 1)), b.all(-(1 << dropped)));
  if constexpr (Kind == Half::bf16) {
    return b.template right<16>(bits);
  } else {
    const V size = b.add(b.both(bits, b.all(0x7FFFFFFF)), b.all(-(exponent << 23)));
    const V code = b.template right<16>(b.either(b.template left<3>(size), b.both(bits, b.all(INT32_MIN))));
    bits = b.zero_if_less(size, b.all(1 << 23), bits);
    return b.zero_if_less(size, b.all(1 << 23), code);
  }
}

/// A code's sign fills its upper bits.
template <Half Kind, class B, class V>
PACELINE_RULE V widened(B b, V code, std::int32_t exponent) {
  if constexpr (Kind == Half::bf16) {
    return b.template left<16>(code);
  } else {
    const V size = b.both(code, b.all(0x7FFF));
    const V bits = b.add(b.template left<13>(size), b.all(exponent << 23));
    return b.either(b.zero_if_less(size, b.all(0x400), bits), b.both(code, b.all(INT32_MIN)));
  }
}

/// Finds by bisection what the `wanted` largest magnitudes are at least. `count_from(bar)` counts those whose bits are
/// at least `bar`.
template <class Count>
PACELINE_RULE Bar find_bar(std::int32_t peak, std::size_t wanted, Count count_from) {
  constexpr std::int32_t likely_depth = 3 << 23;  // An eighth of the peak.
  std::int32_t low = 0;                           // At least `wanted` reach it.
  std::int32_t high = peak + 1;                   // Fewer do.
  std::size_t above = 0;
  for (std::int32_t bar = peak > likely_depth ? peak - likely_depth : peak; high - low > 1;
       bar = low + (high - low) / 2) {
    const std::size_t count = count_from(bar);
    if (count == wanted) return {bar, wanted};
    (count > wanted ? low : high) = bar;
    if (count < wanted) above = count;
  }
  return {low, wanted - above};
}
