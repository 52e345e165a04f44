#pragma once

#include <optional>
#include <string>
#include <vector>

#include <paceline/sparse_table.hpp>
#include <paceline/table.hpp>

#include "base/ids.hpp"
#include "runtime/consistency/plan.hpp"

namespace paceline {

struct TensorShape {
  std::string name;
  std::vector<std::size_t> shape;
  std::int32_t depth = 0;
  bool is_exact = false;
  Halves halves = Halves::none;
  std::vector<std::size_t> strides;

  [[nodiscard]] std::size_t count() const;
};

constexpr std::size_t max_row_width = std::size_t{1} << 16;
constexpr std::uint32_t max_admit_after = 0xFFFF;
/// Of a row or a count, in clocks.
constexpr std::uint64_t max_age = std::uint64_t{1} << 40;
/// A shard has a run of these; see shard_of().
constexpr int hash_slot_bits = 16;
/// One bucket of counts for each slot.
constexpr std::uint64_t counter_unit_bytes = std::uint64_t{64} << hash_slot_bits;

/// As in RowSpec.
struct RowShape {
  std::uint64_t width = 0;
  bool holds_integers = false;
  Initialiser initial;
  std::uint64_t shard_bytes = 0;
  std::uint32_t admit_after = 1;
  std::uint64_t expire_after = 0;
  std::uint64_t counter_bytes = counter_unit_bytes;
};

/// What all roles must agree on about a table.
struct TableSpec {
  std::string name;
  std::vector<TensorShape> tensors;  ///< Sorted by pushed_before.
  Plan plan;
  std::uint64_t chunk_bytes = 0;
  std::uint32_t window = 0;
  std::optional<RowShape> rows;  ///< Of a sparse table, which has no tensors.
};

/// Deepest first, and then by falling name: never by the order of declaration.
[[nodiscard]] bool pushed_before(const TensorShape& one, const TensorShape& other);

[[nodiscard]] bool has_same_rule(const Plan& one, const Plan& other);

/// Throws Error if the table has tensors of halves, and `plan` would do more than take their mean in one go.
void require_fit_for_halves(const TableSpec& spec, const Plan& plan);

/// Throws Error if the table is malformed or past a limit.
void validate(const TableSpec& spec);

/// Throws Error, naming the tensor and both workers, unless they declared the same table.
void require_same(const TableSpec& one, Rank one_worker, const TableSpec& other, Rank other_worker);

}  // namespace paceline
