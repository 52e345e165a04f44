#include "runtime/client/sparse_state.hpp"

#include <algorithm>
#include <bit>

#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// A table of gigabytes takes seconds, and the loop must answer heartbeats meanwhile.
std::size_t rows_per_breath(const RowFormat& format) { return (std::size_t{4} << 20) / format.stored_floats(); }

using KeyedRecord = std::pair<RowKey, const float*>;

awaitable<void> sort_by_key(Role& role, std::vector<KeyedRecord>& records) {
  constexpr std::size_t first_run = std::size_t{1} << 20;
  const auto at = [&](std::size_t place) {
    return records.begin() + static_cast<std::ptrdiff_t>(std::min(place, records.size()));
  };
  for (std::size_t run = first_run; run / 2 < records.size() || run == first_run; run *= 2) {
    for (std::size_t start = 0; start < records.size(); start += run) {
      if (run == first_run) std::sort(at(start), at(start + run));
      if (run > first_run) std::inplace_merge(at(start), at(start + run / 2), at(start + run));
      co_await role.breathe();
    }
  }
}

void append(const RowFormat& format, const float* record, SparseState& state) {
  const auto width = format.shape.width;
  const float* row = record + key_floats;
  state.keys.push_back(key_of(record));
  if (format.shape.holds_integers) {
    state.integers.resize(state.integers.size() + width);
    std::memcpy(&state.integers[state.integers.size() - width], row, format.row_bytes());
  } else {
    state.floats.insert(state.floats.end(), row, row + width);
  }
  for (std::size_t slot = 0; slot < format.slots.size(); ++slot) {
    auto& values = state.slots[format.slots[slot].name];
    values.insert(values.end(), record + format.slot_offset(slot), record + format.slot_offset(slot + 1));
  }
  if (format.counts_steps) state.steps.push_back(std::bit_cast<std::uint32_t>(record[format.stored_floats() - 1]));
}

// What the state lacks of the rule's starts afresh.
void write_record(const RowFormat& format, const SparseState& state, std::size_t place, float* record) {
  const auto width = format.shape.width;
  if (format.shape.holds_integers) std::memcpy(record + key_floats, &state.integers[place * width], format.row_bytes());
  if (!format.shape.holds_integers) std::copy_n(&state.floats[place * width], width, record + key_floats);
  bool has_slots = true;
  for (std::size_t slot = 0; slot < format.slots.size(); ++slot) {
    const auto found = state.slots.find(format.slots[slot].name);
    float* values = record + format.slot_offset(slot);
    if (found == state.slots.end()) std::fill_n(values, width, format.slots[slot].initial);
    if (found != state.slots.end()) std::copy_n(&found->second[place * width], width, values);
    has_slots &= found != state.slots.end();
  }
  if (!format.counts_steps) return;
  record[format.stored_floats() - 1] = std::bit_cast<float>(has_slots && !state.steps.empty() ? state.steps[place] : 0);
}

void require_shape(const RowFormat& format, const SparseState& state, const std::string& what) {
  const RowShape& shape = format.shape;
  if (state.width != shape.width) throw input_error("{} has a width of {}, not {}", what, state.width, shape.width);
  if (!(shape.holds_integers ? state.floats.empty() : state.integers.empty())) {
    throw input_error("{} holds {}, and this one does not", what, shape.holds_integers ? "floats" : "integers");
  }
  const auto values = state.keys.size() * shape.width;
  if (state.floats.size() + state.integers.size() != values ||
      (!state.steps.empty() && state.steps.size() != state.keys.size()) ||
      std::ranges::any_of(state.slots, [&](const auto& slot) { return slot.second.size() != values; })) {
    throw input_error("{} has not one row, with its rule's state, for each key", what);
  }
}

}  // namespace

const SparseState* state_in(const Snapshot* snapshot, const WorkerRows& table) {
  if (snapshot == nullptr) return nullptr;
  const auto found = snapshot->sparse_tables.find(table.spec().name);
  return found == snapshot->sparse_tables.end() ? nullptr : &found->second;
}

awaitable<SparseState> fetch_state(WorkerRows& table) {
  const RowFormat& format = table.format();
  const auto pieces = co_await table.fetch();
  std::vector<KeyedRecord> records;
  for (const auto& piece : pieces) {
    for (std::size_t start = 0; start < piece.size(); start += format.stored_floats()) {
      records.emplace_back(key_of(&piece[start]), &piece[start]);
    }
    co_await table.role().breathe();
  }
  co_await sort_by_key(table.role(), records);

  SparseState state{.width = format.shape.width, .clock = table.clock().value, .samples = table.samples()};
  const auto values = records.size() * state.width;
  format.shape.holds_integers ? state.integers.reserve(values) : state.floats.reserve(values);
  for (const Slot& slot : format.slots) state.slots[slot.name].reserve(values);
  for (const auto& [key, record] : records) {
    append(format, record, state);
    if (state.keys.size() % rows_per_breath(format) == 0) co_await table.role().breathe();
  }
  co_return state;
}

awaitable<void> require_fit(WorkerRows& table, const SparseState& state) {
  const RowFormat& format = table.format();
  const auto what = fmt::format("table '{}' in the snapshot", table.spec().name);
  require_shape(format, state, what);
  std::vector<float> record(format.stored_floats());
  for (std::size_t place = 0; place < state.keys.size(); ++place) {
    if (place > 0 && state.keys[place - 1] >= state.keys[place]) throw input_error("the keys of {} do not rise", what);
    write_record(format, state, place, record.data());
    if (!format.is_sound_state(record.data())) {
      throw input_error("row {} of {} holds NaN or a number out of range", state.keys[place], what);
    }
    if ((place + 1) % rows_per_breath(format) == 0) co_await table.role().breathe();
  }
}

awaitable<void> store_state(WorkerRows& table, const SparseState& state) {
  const auto write = [&](std::size_t place, float* record) { write_record(table.format(), state, place, record); };
  return table.store(state.keys, write, state.samples);
}

}  // namespace paceline
