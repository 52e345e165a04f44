#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include <paceline/worker.hpp>

/// A table of odd sizes whose gradient depends on the weights, so that any wrong read shows in the end.
namespace paceline::test {

using Weights = std::vector<std::vector<float>>;

inline const std::vector<TensorSpec> toy_tensors{{"a", {3}}, {"b", {71, 53}}, {"c", {0}}, {"d", {}}, {"e", {2501}}};

/// Those that apply each update whole, and so all but gossip, which is the last.
inline std::span<const std::string_view> whole_update_modes() { return mode_names().first(mode_names().size() - 1); }

inline bool drops_late(std::string_view mode) {
  const auto quorum = mode_preset(mode, {.staleness = 0}).quorum;
  return quorum && quorum->drops_late;
}

inline Options job_of(std::uint32_t workers, std::uint32_t shards = 1, std::uint32_t window = 0) {
  return {.workers = workers, .shards = shards, .chunk_bytes = 4096, .window = window};
}

inline float toy_gradient(float weight, std::uint32_t rank, std::uint64_t clock, std::size_t at) {
  return 0.3F * weight + static_cast<float>((at * 7 + std::size_t{rank} * 13 + clock * 29) % 31) / 17 - 0.9F;
}

inline void fill_toy_gradient(const auto& table, std::uint32_t rank) {
  for (std::size_t tensor = 0; tensor < toy_tensors.size(); ++tensor) {
    const auto weights = table.weights(tensor);
    const auto gradient = table.gradient(tensor);
    for (std::size_t at = 0; at < weights.size(); ++at)
      gradient[at] = toy_gradient(weights[at], rank, table.clock(), at);
  }
}

inline void fill_gradient(const Table& table, float value) {
  for (std::size_t tensor = 0; tensor < toy_tensors.size(); ++tensor) std::ranges::fill(table.gradient(tensor), value);
}

inline Weights weights_of(const auto& table) {
  Weights weights;
  for (std::size_t tensor = 0; tensor < toy_tensors.size(); ++tensor) {
    weights.emplace_back(table.weights(tensor).begin(), table.weights(tensor).end());
  }
  return weights;
}

/// Workers take unequal batches.
inline boost::asio::awaitable<void> train_toy(Table table, std::uint32_t rank, int steps) {
  for (int step = 0; step < steps; ++step) {
    fill_toy_gradient(table, rank);
    co_await table.push_pull(10 + rank);
  }
}

}  // namespace paceline::test
