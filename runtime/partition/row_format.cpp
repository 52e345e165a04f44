#include "runtime/partition/row_format.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>

#include "kernels/update.hpp"

namespace paceline {
namespace {

constexpr std::uint32_t default_row_window = 4;
constexpr std::int32_t spoilt_integer = std::numeric_limits<std::int32_t>::min();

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

void RowFormat::append(const float* record, SparseState& state) const {
  const auto width = shape.width;
  const float* row = record + key_floats;
  state.keys.push_back(key_of(record));
  if (shape.holds_integers) {
    state.integers.resize(state.integers.size() + width);
    std::memcpy(&state.integers[state.integers.size() - width], row, row_bytes());
  } else {
    state.floats.insert(state.floats.end(), row, row + width);
  }
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    auto& values = state.slots[slots[slot].name];
    values.insert(values.end(), record + slot_offset(slot), record + slot_offset(slot + 1));
  }
  if (counts_steps) state.steps.push_back(std::bit_cast<std::uint32_t>(record[stored_floats() - 1]));
}

void RowFormat::write_record(const SparseState& state, std::size_t place, float* record) const {
  const auto width = shape.width;
  if (shape.holds_integers) std::memcpy(record + key_floats, &state.integers[place * width], row_bytes());
  if (!shape.holds_integers) std::copy_n(&state.floats[place * width], width, record + key_floats);
  bool has_slots = true;
  for (std::size_t slot = 0; slot < slots.size(); ++slot) {
    const auto found = state.slots.find(slots[slot].name);
    float* values = record + slot_offset(slot);
    if (found == state.slots.end()) std::fill_n(values, width, slots[slot].initial);
    if (found != state.slots.end()) std::copy_n(&found->second[place * width], width, values);
    has_slots &= found != state.slots.end();
  }
  if (!counts_steps) return;
  record[stored_floats() - 1] = std::bit_cast<float>(has_slots && !state.steps.empty() ? state.steps[place] : 0);
}

void RowFormat::require_fit(const SparseState& state, const std::string& what) const {
  if (state.width != shape.width) throw input_error("{} has a width of {}, not {}", what, state.width, shape.width);
  if (!(shape.holds_integers ? state.floats.empty() : state.integers.empty())) {
    throw input_error("{} holds {}, and this one does not", what, shape.holds_integers ? "floats" : "integers");
  }
  require_whole_rows(state, what);
  std::vector<float> record(stored_floats());
  for (std::size_t place = 0; place < state.keys.size(); ++place) {
    write_record(state, place, record.data());
    bool is_fit = is_sound(&record[key_floats]);
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      const float* values = &record[slot_offset(slot)];
      is_fit &= is_sound(values) && !(slots[slot].holds_squares && *std::min_element(values, values + shape.width) < 0);
    }
    if (!is_fit) throw input_error("row {} of {} holds NaN or a number out of range", state.keys[place], what);
  }
}

Error no_room_error(const TableSpec& spec, const std::string& shard, std::uint64_t rows) {
  const auto limit = spec.rows.value_or(RowShape()).shard_bytes;
  return input_error(
      "table '{}' has reached its limit of {} on {}, so {} new rows were left out; raise shard_bytes, or "
      "add shards on other hosts",
      spec.name, limit == 0 ? "its share of 3/4 of the host's memory" : fmt::format("{} bytes", limit), shard, rows);
}

void require_whole_rows(const SparseState& state, const std::string& what) {
  const auto has_rows = [&](std::size_t values) { return values == state.keys.size() * state.width; };
  if (state.width > max_row_width || !has_rows(state.floats.size() + state.integers.size()) ||
      (!state.floats.empty() && !state.integers.empty()) ||
      (!state.steps.empty() && state.steps.size() != state.keys.size()) ||
      (!state.ages.empty() && state.ages.size() != state.keys.size()) ||
      !std::ranges::all_of(state.slots, [&](const auto& slot) { return has_rows(slot.second.size()); })) {
    throw input_error("{} has not one row, with its rule's state, for each key", what);
  }
  const auto& [keys, pushes, ages] = state.counts;
  if (pushes.size() != keys.size() || ages.size() != keys.size())
    throw input_error("{} has not one count of pushes, with its age, for each key that is counted", what);
}

}  // namespace paceline
