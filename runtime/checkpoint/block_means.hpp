#pragma once

#include <algorithm>
#include <map>
#include <tuple>

#include "runtime/checkpoint/blocks.hpp"

namespace paceline {

/// Averages the exports of several replicas of one dense table. They come side by side, so few blocks wait at a time.
class BlockMeans {
 public:
  explicit BlockMeans(std::size_t replicas) : replicas_(replicas) {}

  /// Returns the mean once every replica has given this block. Its count of steps is the highest.
  [[nodiscard]] std::optional<Block> add(Block block) {
    if (replicas_ == 1) return block;
    auto& dense = std::get<DenseBlock>(block);
    const std::tuple key{dense.tensor, dense.slot, dense.offset, dense.values.size()};
    Sum& sum = sums_[key];
    sum.values.resize(dense.values.size());
    std::ranges::transform(sum.values, dense.values, sum.values.begin(), std::plus());
    sum.steps = std::max(sum.steps, dense.steps);
    if (++sum.replicas < replicas_) return std::nullopt;
    std::ranges::transform(sum.values, dense.values.begin(),
                           [this](double value) { return static_cast<float>(value / static_cast<double>(replicas_)); });
    dense.steps = sum.steps;
    sums_.erase(key);
    return block;
  }

 private:
  struct Sum {
    std::vector<double> values;
    std::optional<std::uint32_t> steps;
    std::size_t replicas = 0;
  };

  std::size_t replicas_;
  std::map<std::tuple<std::string, std::string, std::uint64_t, std::size_t>, Sum> sums_;
};

}  // namespace paceline
