#include "runtime/partition/row_format.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/update.hpp"

namespace paceline {
namespace {

constexpr std::size_t max_row_width = std::size_t{1} << 16;
constexpr std::uint32_t default_row_window = 4;
constexpr std::int32_t spoilt_integer = std::numeric_limits<std::int32_t>::min();
// With 24 bits to a draw, a normal one lies within so many deviations.
constexpr float widest_draw = 6;

template <class Number>
void add_each(const void* from, void* to, std::size_t count, const auto& sum) {
  for (std::size_t at = 0; at < count * sizeof(Number); at += sizeof(Number)) {
    Number total{};
    Number more{};
    std::memcpy(&total, static_cast<std::byte*>(to) + at, sizeof total);
    std::memcpy(&more, static_cast<const std::byte*>(from) + at, sizeof more);
    total = sum(total, more);
    std::memcpy(static_cast<std::byte*>(to) + at, &total, sizeof total);
  }
}

// Null if it suits.
const char* objection_to_plan(const Plan& plan, const RowShape& shape) {
  const Consistency& consistency = plan.consistency;
  if (consistency.on_ring || consistency.quorum || consistency.plugin || consistency.stretch > 0) {
    return "a consistency other than bsp, ssp or asp";
  }
  if (consistency.correction > Correction::none) return "a correction";
  if (consistency.look_ahead > 0.0F) return "look-ahead";
  if (is_compressed(plan)) return "compression";
  if (std::holds_alternative<Mean>(plan.rule)) return "the rule Mean";
  return shape.holds_integers && !std::holds_alternative<Add>(plan.rule) ? "an optimizer for integers" : nullptr;
}

}  // namespace

// A buffer of momentum for each worker would multiply the table's size, so they share one.
RowFormat::RowFormat(const TableSpec& spec)
    : shape(spec.rows.value_or(RowShape())),
      slots(state_slots({spec.plan.rule}, 1)),
      counts_steps(!slots.empty() && !std::holds_alternative<Sgd>(spec.plan.rule)),
      takes_gradients(!std::holds_alternative<Add>(spec.plan.rule)),
      window{spec.window == 0 ? default_row_window : spec.window,
             std::max<std::uint64_t>(spec.chunk_bytes, stored_floats() * sizeof(float))} {}

// Checkpoints leave out the rows that were never updated, so these values are part of their format.
void RowFormat::write_initial_row(RowKey key, float* row) const {
  const auto [kind, mean, spread, seed] = shape.initial;
  const auto stored = [&](float draw) {
    const float value = std::fma(spread, draw, mean);
    return shape.holds_integers ? std::bit_cast<float>(static_cast<std::int32_t>(std::lround(value))) : value;
  };
  if (spread == 0) return (void)std::fill_n(row, shape.width, stored(0));
  constexpr std::uint64_t stride = 0x9E3779B97F4A7C15;
  auto counter = scrambled(scrambled(seed + stride) ^ key);
  for (std::size_t at = 0; at < shape.width; at += 2) {
    const auto bits = scrambled(counter += stride);
    const float first = static_cast<float>((bits >> 40) + 1) * 0x1p-24F;
    const float second = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
    std::array draws{2 * first - 1, 2 * second - 1};
    if (kind == Initialiser::Kind::normal) {  // By Box and Muller.
      const float radius = std::sqrt(-2 * std::log(first));
      const float angle = 2 * std::numbers::pi_v<float> * second;
      draws = {radius * std::cos(angle), radius * std::sin(angle)};
    }
    row[at] = stored(draws[0]);
    if (at + 1 < shape.width) row[at + 1] = stored(draws[1]);
  }
}

void RowFormat::write_initial_state(RowKey key, float* record) const {
  write_initial_row(key, record + key_floats);
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    std::fill_n(record + slot_offset(slot), shape.width, slots[slot].initial);
  }
  if (counts_steps) record[stored_floats() - 1] = 0;
}

void RowFormat::add(const void* from, void* to, std::size_t count) const {
  if (!shape.holds_integers) return add_each<float>(from, to, count, std::plus());
  add_each<std::int32_t>(from, to, count, [](std::int32_t total, std::int32_t more) {
    const auto sum = std::int64_t{total} + more;
    const bool is_spoilt = std::min(total, more) == spoilt_integer || sum != static_cast<std::int32_t>(sum);
    return is_spoilt ? spoilt_integer : static_cast<std::int32_t>(sum);
  });
}

bool RowFormat::is_sound(const float* row) const {
  if (!shape.holds_integers) return std::isfinite(kernels::peak({row, shape.width}));
  return std::none_of(row, row + shape.width,
                      [](const float& bits) { return std::bit_cast<std::int32_t>(bits) == spoilt_integer; });
}

bool RowFormat::is_sound_state(const float* record) const {
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    const float* values = record + slot_offset(slot);
    if (!is_sound(values) || (slots[slot].holds_squares && *std::min_element(values, values + shape.width) < 0)) {
      return false;
    }
  }
  return is_sound(record + key_floats);
}

void validate_rows(const TableSpec& spec) {
  const RowShape shape = spec.rows.value_or(RowShape());
  if (shape.width < 1 || shape.width > max_row_width || !spec.tensors.empty()) {
    throw input_error("table '{}' has a width of {}, but that must be from 1 to {}", spec.name, shape.width,
                      max_row_width);
  }
  const Initialiser& initial = shape.initial;
  const float most = shape.holds_integers ? 0x1p30F : 0x1p127F;
  if (initial.kind > Initialiser::Kind::normal ||
      !(initial.spread >= 0 && std::abs(initial.mean) + widest_draw * initial.spread <= most)) {
    throw input_error("table '{}' starts from a mean of {} and a spread of {}, which its rows cannot hold", spec.name,
                      initial.mean, initial.spread);
  }
  if (const char* what = objection_to_plan(spec.plan, shape)) {
    throw input_error("table '{}' is sparse, and so cannot have {}", spec.name, what);
  }
}

}  // namespace paceline
