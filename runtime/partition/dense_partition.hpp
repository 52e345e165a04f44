#pragma once

#include "runtime/partition/partition.hpp"
#include "runtime/partition/updater.hpp"

namespace paceline {

/// Starts the name of a compressed table's slot for each worker, which that worker owns.
constexpr std::string_view residual_slot = "residual/";

/// The chunks of a dense table that a shard or a ring member owns, numbered within that owner.
class DensePartition final : public Partition {
 public:
  /// With a `slot`, the store holds that array of the table, and the partition has nothing else.
  DensePartition(TableSpec spec, Layout own, std::shared_ptr<WeightStore> store, std::string slot = "");

  /// Call preserve() before it applies an update.
  [[nodiscard]] Updater& updater() const { return *updater_; }
  /// What a codec has yet to send of a chunk's rounds.
  [[nodiscard]] float* pull_residual(std::size_t chunk) const { return updater_->part_of(pull_residual_.get(), chunk); }
  void set_members(std::uint32_t workers, const std::vector<Rank>& members);
  /// It takes no more updates, and exports what carries over to the `next` plan: the weights, and the state of the same
  /// rule. Shared momentum becomes each worker's, and theirs its mean.
  void retire(const Plan& next);

  void reset() override;
  std::uint64_t install(const Block& block) override;
  void copy(std::size_t chunk, const Selection& selection, std::deque<Block>& to) const override;

 private:
  [[nodiscard]] std::size_t units() const override { return layout_.chunks.size(); }
  [[nodiscard]] float* weights_to_change(std::size_t chunk);
  void install(const DenseBlock& block, const Layout::Overlap& place);

  TableSpec spec_;
  Layout layout_;
  std::shared_ptr<WeightStore> store_;
  std::string slot_;
  std::unique_ptr<Updater> updater_;
  std::shared_ptr<Arena> pull_residual_;
  std::pair<std::uint32_t, std::vector<Rank>> members_;
  std::optional<Plan> next_;
};

}  // namespace paceline
