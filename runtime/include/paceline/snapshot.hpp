#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace paceline {

struct TensorState {
  std::vector<std::size_t> shape;
  std::vector<float> weights;
  /// The optimizer's arrays, named as in torch.optim; "momentum_buffer/2" is worker 2's own.
  std::map<std::string, std::vector<float>> slots;
  /// The updates that the tensor has had.
  std::uint32_t steps = 0;
};

struct TableState {
  std::map<std::string, TensorState> tensors;
  std::uint64_t clock = 0;
  std::uint64_t samples = 0;
};

/// The keys of a sparse table that have been pushed, but too seldom for a row.
struct PushCounts {
  std::vector<std::uint64_t> keys;
  std::vector<std::uint32_t> pushes;
  std::vector<std::uint64_t> ages;  ///< The clocks since the last of those.

  friend bool operator==(const PushCounts&, const PushCounts&) = default;
};

/// The rows of a sparse table that have been updated, one after another in each array.
struct SparseState {
  std::size_t width = 0;
  std::vector<std::uint64_t> keys;  ///< Rising.
  std::vector<float> floats;        ///< This or the next is empty.
  std::vector<std::int32_t> integers;
  std::map<std::string, std::vector<float>> slots;
  std::vector<std::uint32_t> steps;  ///< The updates of each row, if the rule counts them.
  std::uint64_t clock = 0;
  std::uint64_t samples = 0;
  std::vector<std::uint64_t> ages;  ///< The clocks since each row's last update, if rows expire.
  PushCounts counts;

  friend bool operator==(const SparseState&, const SparseState&) = default;
};

/// A job's state at a cut. It is keyed by names, so it does not depend on chunks or on the number of shards.
struct Snapshot {
  std::map<std::string, TableState> tables;
  /// What each worker brought to the cut, by rank; empty for one that is gone or has only just entered.
  std::vector<std::string> workers;
  std::map<std::string, SparseState> sparse_tables;
};

}  // namespace paceline
