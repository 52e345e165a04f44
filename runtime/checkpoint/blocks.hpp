#pragma once

#include <deque>
#include <functional>

#include "runtime/wire/control.hpp"

/// Between a Snapshot and its blocks. A snapshot's *outline* has its names, shapes and clocks, and no values.
namespace paceline {

/// Empty at the end. It may block, and throw Error.
using BlockSource = std::function<std::optional<Block>()>;

/// State that can be read more than once, in memory or in files.
struct SavedState {
  std::shared_ptr<Snapshot> outline;
  std::function<BlockSource()> blocks;
  bool has_values = true;  ///< In `outline` too.
};
[[nodiscard]] SavedState saved_state_of(Snapshot snapshot);

/// Leaves only the rows at `places`, in that order.
void keep_rows(SparseState& rows, std::span<const std::size_t> places);

/// Cuts arrays, which it borrows, into blocks as they are taken.
class BlockList {
 public:
  /// Zeros if `values` is empty.
  void add(DenseBlock start, std::span<const float> values, std::size_t count);
  void add(const std::string& table, const SparseState& rows);
  std::optional<Block> operator()();

 private:
  std::deque<std::function<Block()>> pieces_;
};

class SnapshotBuilder {
 public:
  /// It uses the memory of `spare`, and takes at most `max_floats` for tensors.
  SnapshotBuilder(Snapshot outline, Snapshot spare, std::uint64_t max_floats = ~std::uint64_t{0})
      : snapshot_(std::move(outline)), spare_(std::move(spare)), floats_left_(max_floats) {}

  /// Both throw Error if the blocks do not fill the outline.
  void add(const Block& block);
  [[nodiscard]] Snapshot finish();

 private:
  Snapshot snapshot_;
  Snapshot spare_;
  std::uint64_t floats_left_;
  std::uint64_t floats_lacking_ = 0;
};

/// Reads it all. Throws Error, naming the tensor or the row, unless each of `tables` that it has can take it.
void require_fit(std::span<const TableSpec> tables, const SavedState& saved);
/// Throws Error unless `values` are `count` finite numbers. `what` names them.
void require_values(std::span<const float> values, std::size_t count, const std::string& what);

}  // namespace paceline
