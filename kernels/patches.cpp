#include "kernels/patches.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/patches.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace paceline::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::CappedTag<float, channel_block>;
using Vector = hn::Vec<Floats>;

using Integers = hn::RebindToSigned<Floats>;
using Bytes = hn::Rebind<std::uint8_t, Floats>;

HWY_INLINE std::size_t pixel_offset(const PoolingRow& row, std::size_t x, int pixel) {
  return (pixel < 2 ? 0 : row.row_floats) + (2 * x + pixel % 2) * row.channels;
}

void pool_on_target(const PoolingRow& shape, const float* image, float* pooled, std::uint8_t* winners) {
  const PoolingRow row = shape;  // Stores through the bytes could otherwise be taken to change it.
  const Floats d;
  const Integers numbers;
  for (std::size_t x = 0; x < row.width; ++x) {
    for (std::size_t at = 0; at < row.channels; at += hn::Lanes(d)) {
      Vector best = hn::Zero(d);
      auto winner = hn::Set(numbers, 4);
      for (int pixel = 0; pixel < 4; ++pixel) {
        const Vector value = hn::LoadU(d, image + pixel_offset(row, x, pixel) + at);
        const auto wins = hn::Or(hn::Gt(value, best), hn::IsNaN(value));
        best = hn::IfThenElse(wins, value, best);
        winner = hn::IfThenElse(hn::RebindMask(numbers, wins), hn::Set(numbers, pixel), winner);
      }
      hn::StoreU(best, d, pooled + x * row.channels + at);
      hn::StoreU(hn::DemoteTo(Bytes(), winner), Bytes(), winners + x * row.channels + at);
    }
  }
}

void unpool_on_target(const PoolingRow& shape, const float* slopes, const std::uint8_t* winners, float* image_slopes) {
  const PoolingRow row = shape;
  const Floats d;
  const Integers numbers;
  for (std::size_t x = 0; x < row.width; ++x) {
    for (std::size_t at = 0; at < row.channels; at += hn::Lanes(d)) {
      const Vector slope = hn::LoadU(d, slopes + x * row.channels + at);
      const auto winner = hn::PromoteTo(numbers, hn::LoadU(Bytes(), winners + x * row.channels + at));
      for (int pixel = 0; pixel < 4; ++pixel) {
        const auto won = hn::RebindMask(d, hn::Eq(winner, hn::Set(numbers, pixel)));
        hn::StoreU(hn::IfThenElseZero(won, slope), d, image_slopes + pixel_offset(row, x, pixel) + at);
      }
    }
  }
}

std::size_t find_nonzero_on_target(const float* values, std::size_t count, std::uint32_t* places) {
  const Floats d;
  const hn::RebindToUnsigned<Floats> numbers;
  std::size_t found = 0;
  for (std::size_t at = 0; at < count; at += hn::Lanes(d)) {
    const auto wanted = hn::RebindMask(numbers, hn::Not(hn::Eq(hn::LoadU(d, values + at), hn::Zero(d))));
    hn::StoreU(hn::Compress(hn::Iota(numbers, static_cast<std::uint32_t>(at)), wanted), numbers, places + found);
    found += hn::CountTrue(numbers, wanted);
  }
  return found;
}

// Calls `visit(sum, row, column)` for nine sums that stay in registers. Scalable vectors cannot be put in an array.
template <class Visit>
HWY_INLINE void for_nine(Visit visit, Vector& a, Vector& b, Vector& c, Vector& d, Vector& e, Vector& f, Vector& g,
                         Vector& h, Vector& i) {
  visit(a, 0, 0), visit(b, 0, 1), visit(c, 0, 2);
  visit(d, 1, 0), visit(e, 1, 1), visit(f, 1, 2);
  visit(g, 2, 0), visit(h, 2, 1), visit(i, 2, 2);
}

// to[row][column] += the sum over `count` turns of factor(turn) × term(turn, row, column).
template <class Factor, class Term>
HWY_INLINE void accumulate(Patch<float> to, std::size_t column_floats, std::size_t count, Factor factor, Term term) {
  const Floats tag;
  Vector a = hn::Zero(tag), b = a, c = a, d = a, e = a, f = a, g = a, h = a, i = a;
  for (std::size_t turn = 0; turn < count; ++turn) {
    const Vector shared = factor(turn);
    const auto add = [&](Vector& sum, std::size_t row, std::size_t column)
                         HWY_ATTR { sum = hn::MulAdd(shared, term(turn, row, column), sum); };
    for_nine(add, a, b, c, d, e, f, g, h, i);
  }
  const auto store = [&](Vector& sum, std::size_t row, std::size_t column) HWY_ATTR {
    float* place = to.values + row * to.row_floats + column * column_floats;
    hn::StoreU(hn::Add(sum, hn::LoadU(tag, place)), tag, place);
  };
  for_nine(store, a, b, c, d, e, f, g, h, i);
}

void add_patches_on_target(std::span<const Weighted> terms, Patch<const float> from, Patch<float> to,
                           std::size_t channels) {
  const Floats d;
  for (std::size_t at = 0; at < channels; at += hn::Lanes(d)) {
    accumulate(
        {to.values + at, to.row_floats}, channels, terms.size(),
        [&](std::size_t turn) HWY_ATTR { return hn::Set(d, terms[turn].weight); },
        [&](std::size_t turn, std::size_t row, std::size_t column) HWY_ATTR {
          return hn::LoadU(d, from.values + at + terms[turn].offset + row * from.row_floats + column * channels);
        });
  }
}

void add_products_on_target(Patch<const float> image, std::size_t pixel_floats, std::size_t width, const float* slopes,
                            std::size_t slopes_each, float* to) {
  const Floats d;
  for (std::size_t at = 0; at < slopes_each; at += hn::Lanes(d)) {
    accumulate(
        {to + at, 3 * slopes_each}, slopes_each, width,
        [&](std::size_t x) HWY_ATTR { return hn::LoadU(d, slopes + x * slopes_each + at); },
        [&](std::size_t x, std::size_t row, std::size_t column)
            HWY_ATTR { return hn::Set(d, image.values[row * image.row_floats + (x + column) * pixel_floats]); });
  }
}

}  // namespace paceline::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace paceline::kernels {

HWY_EXPORT(pool_on_target);
HWY_EXPORT(unpool_on_target);
HWY_EXPORT(find_nonzero_on_target);
HWY_EXPORT(add_patches_on_target);
HWY_EXPORT(add_products_on_target);

void pool(const PoolingRow& row, const float* image, float* pooled, std::uint8_t* winners) {
  HWY_DYNAMIC_DISPATCH(pool_on_target)(row, image, pooled, winners);
}

void unpool(const PoolingRow& row, const float* slopes, const std::uint8_t* winners, float* image_slopes) {
  HWY_DYNAMIC_DISPATCH(unpool_on_target)(row, slopes, winners, image_slopes);
}

std::size_t find_nonzero(const float* values, std::size_t count, std::uint32_t* places) {
  return HWY_DYNAMIC_DISPATCH(find_nonzero_on_target)(values, count, places);
}

void add_patches(std::span<const Weighted> terms, Patch<const float> from, Patch<float> to, std::size_t channels) {
  HWY_DYNAMIC_DISPATCH(add_patches_on_target)(terms, from, to, channels);
}

void add_products(Patch<const float> image, std::size_t pixel_floats, std::size_t width, const float* slopes,
                  std::size_t slopes_each, float* to) {
  HWY_DYNAMIC_DISPATCH(add_products_on_target)(image, pixel_floats, width, slopes, slopes_each, to);
}

}  // namespace paceline::kernels
#endif
