#include "kernels/packed_sum.hpp"

#include <algorithm>
#include <cstring>

#include "base/errors.hpp"
#include "kernels/half_floats.hpp"

namespace paceline::kernels {
namespace {

// Both halves of so many floats stay in the first cache, widened, beside their sums.
constexpr std::size_t packed_block = 1024;

// Which half of a float is which value makes no difference, as long as each goes back to where it came from.
template <class Format>
void widen_pairs(const float* from, std::size_t count, float* to) {
  for (std::size_t at = 0; at < count; ++at) {
    std::uint32_t pair = 0;
    std::memcpy(&pair, from + at, sizeof pair);
    to[at] = Format::load(static_cast<std::uint16_t>(pair));
    to[count + at] = Format::load(static_cast<std::uint16_t>(pair >> 16));
  }
}

template <class Format>
void narrow_pairs(const float* from, std::size_t count, float* to) {
  for (std::size_t at = 0; at < count; ++at) {
    const std::uint32_t pair = Format::store(from[at]) | std::uint32_t{Format::store(from[count + at])} << 16;
    std::memcpy(to + at, &pair, sizeof pair);
  }
}

template <class Format>
void sum_pairs(std::span<const Term> terms, float* to, std::size_t count) {
  std::array<float, 2 * packed_block> sum;   // NOLINT(*-member-init)
  std::array<float, 2 * packed_block> next;  // NOLINT(*-member-init)
  for (std::size_t start = 0; start < count; start += packed_block) {
    const auto size = std::min(packed_block, count - start);
    widen_pairs<Format>(terms[0].values + start, size, sum.data());
    std::array<Term, 2> both{{{sum.data(), terms[0].weight}}};
    if (terms.size() == 1) update(SumStep{}, {std::span(both).first(1), sum.data(), sum.data(), {}, 2 * size});
    for (const Term& term : terms.subspan(1)) {
      widen_pairs<Format>(term.values + start, size, next.data());
      both[1] = {next.data(), term.weight};
      update(SumStep{}, {both, sum.data(), sum.data(), {}, 2 * size});
      both[0].weight = 1;
    }
    narrow_pairs<Format>(sum.data(), size, to + start);
  }
}

}  // namespace

void sum_packed(DataType type, std::span<const Term> terms, float* to, std::size_t count) {
  check((type == DataType::f16 || type == DataType::bf16) && !terms.empty(), "a packed sum has terms of 16 bits");
  type == DataType::f16 ? sum_pairs<Float16>(terms, to, count) : sum_pairs<Bfloat16>(terms, to, count);
}

}  // namespace paceline::kernels
