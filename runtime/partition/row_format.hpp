#pragma once

#include <paceline/snapshot.hpp>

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

  /// Whether a pushed increment is sure to be added to the row that its worker last saw.
  [[nodiscard]] bool only_adds() const { return !takes_gradients && shape.admit_after == 1 && shape.expire_after == 0; }

  void write_initial_row(RowKey key, float* row) const;
  /// All of a stored record but its key.
  void write_initial_state(RowKey key, float* record) const;
  /// A sum of integers that leaves their range becomes -2^31 and stays that, as NaN does among floats.
  void add(const void* from, void* to, std::size_t count) const;
  /// Whether the row holds neither of those, nor infinity.
  [[nodiscard]] bool is_sound(const float* row) const;

  /// These two turn a stored record into a row of `state`, and back. What that lacks of the rule's starts afresh.
  void append(const float* record, SparseState& state) const;
  void write_record(const SparseState& state, std::size_t place, float* record) const;
  /// Throws Error, naming `what`, unless all of `state` can be stored.
  void require_fit(const SparseState& state, const std::string& what) const;

  RowShape shape;
  std::vector<Slot> slots;
  bool counts_steps = false;
  bool takes_gradients = false;
  Window window;  ///< Of each side's inbox.
};

[[nodiscard]] Error no_room_error(const TableSpec& spec, const std::string& shard, std::uint64_t rows);
/// Throws Error, naming `what`, unless each of its arrays has one row for each key.
void require_whole_rows(const SparseState& state, const std::string& what);

}  // namespace paceline
