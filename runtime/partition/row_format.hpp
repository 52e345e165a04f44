#pragma once

#include "runtime/partition/records.hpp"
#include "runtime/wire/table_spec.hpp"
#include "transport/transfer.hpp"

namespace paceline {

/// How a sparse table's rows lie in records, and the arithmetic that workers and shards must agree on. A stored record
/// is the key, the row, each slot of the rule, and then the count of updates if the rule needs that.
struct RowFormat {
  /// Of a spec that has rows.
  explicit RowFormat(const TableSpec& spec);

  [[nodiscard]] std::size_t row_bytes() const { return shape.width * sizeof(float); }
  [[nodiscard]] std::size_t pushed_floats() const { return key_floats + shape.width; }
  [[nodiscard]] std::size_t slot_offset(std::size_t slot) const { return key_floats + (1 + slot) * shape.width; }
  [[nodiscard]] std::size_t stored_floats() const { return slot_offset(slots.size()) + (counts_steps ? 1 : 0); }

  void write_initial_row(RowKey key, float* row) const;
  /// All of a stored record but its key.
  void write_initial_state(RowKey key, float* record) const;
  /// A sum of integers that leaves their range becomes -2^31 and stays that, as NaN does among floats.
  void add(const void* from, void* to, std::size_t count) const;
  /// Whether the row holds neither of those, nor infinity.
  [[nodiscard]] bool is_sound(const float* row) const;
  /// The same for a stored record, whose squares must not be negative either.
  [[nodiscard]] bool is_sound_state(const float* record) const;

  RowShape shape;
  std::vector<Slot> slots;
  bool counts_steps = false;
  bool takes_gradients = false;
  Window window;  ///< Of each side's inbox.
};

/// Throws Error, naming the setting, if the rows or the plan of such a spec are none that a sparse table can have.
void validate_rows(const TableSpec& spec);

}  // namespace paceline
