#pragma once

#include <span>

#include "kernels/update.hpp"
#include "runtime/partition/partition.hpp"
#include "runtime/partition/row_format.hpp"

namespace paceline {

/// A worker's increments of one clock, as far as they are this shard's, and what came of them.
struct RowPush {
  std::vector<float> records;
  std::uint64_t samples = 0;
  float rate = 1;  ///< A factor on the rule's learning rate. A round takes that of its first push with samples.
  std::uint32_t rows_refused = 0;
  std::uint64_t rows_without_room = 0;
};

/// The memory of all sparse tables on one thread of a shard.
struct RowBudget {
  std::uint64_t limit_bytes = 0;
  std::uint64_t used_bytes = 0;
};

/// One shard's rows of a table, and the rule that updates them. It does no I/O. A row takes memory from its first
/// update on, and is updated whole or not at all.
class RowStore final : public Partition {
 public:
  /// Its rows count against `budget`, which it borrows. That is also their limit, unless `max_bytes` is above 0.
  RowStore(const TableSpec& spec, std::uint64_t max_bytes, RowBudget& budget);
  ~RowStore() override { budget_.used_bytes -= bytes(); }

  [[nodiscard]] const RowFormat& format() const { return format_; }
  [[nodiscard]] const Records& records() const { return records_; }

  [[nodiscard]] std::uint64_t bytes() const { return records_.size() * row_bytes(); }

  void read(std::span<const std::byte> keys, float* rows) const;
  /// One update, from one push or from a round's in rank order. `position` is the samples before it.
  void apply(std::span<RowPush* const> pushes, std::uint64_t position, std::size_t workers);

  /// For a backup: stores records as its primary has them. Throws Error if they are malformed.
  void put(std::span<const float> records);

  /// A backup must take whatever its primary had room for.
  bool is_unlimited = false;
  /// If this is set, apply() adds each record to it as that is stored.
  std::vector<float>* changes = nullptr;

  void reset() override;
  std::uint64_t install(const Block& block) override;
  void copy(std::size_t place, std::deque<Block>& to) const override;

 private:
  enum class Fate : std::uint8_t { applied, refused, no_room };

  [[nodiscard]] std::size_t units() const override { return records_.size(); }
  static void note(Fate fate, RowPush& push);
  void apply_singly(RowPush& push);
  void apply_mean(std::span<RowPush* const> pushes, std::uint64_t samples);
  [[nodiscard]] Fate update(const float* increment, float* record);
  [[nodiscard]] bool step_draft(const float* gradient);
  [[nodiscard]] std::uint64_t row_bytes() const { return records_.record_bytes() + Records::index_bytes; }
  [[nodiscard]] bool has_room() const;
  [[nodiscard]] Fate keep_draft(RowKey key, float* record);

  std::string name_;
  Plan plan_;
  RowFormat format_;
  std::uint64_t max_bytes_;
  RowBudget& budget_;
  Records records_;
  Records mean_;
  std::vector<float> draft_;  // A record is updated here, and copied back if the result is sound.
  kernels::StepFactors factors_;
  std::optional<kernels::UpdateStep> step_;  // For those factors.
};

}  // namespace paceline
