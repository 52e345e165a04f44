#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/ids.hpp"
#include "runtime/consistency/plan.hpp"

namespace paceline {

struct TensorShape {
  std::string name;
  std::vector<std::size_t> shape;
  std::int32_t depth = 0;

  [[nodiscard]] std::size_t count() const;
};

/// What all roles must agree on about a table.
struct TableSpec {
  std::string name;
  std::vector<TensorShape> tensors;  ///< Sorted by pushed_before.
  Plan plan;
  std::uint64_t chunk_bytes = 0;
  std::uint32_t window = 0;
};

/// Deepest first, and then by falling name: never by the order of declaration.
[[nodiscard]] bool pushed_before(const TensorShape& one, const TensorShape& other);

/// Throws Error if the table is malformed or past a limit.
void validate(const TableSpec& spec);

/// Throws Error, naming the tensor and both workers, unless they declared the same table.
void require_same(const TableSpec& one, Rank one_worker, const TableSpec& other, Rank other_worker);

}  // namespace paceline
