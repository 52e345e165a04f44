#pragma once

#include <deque>
#include <span>

#include "kernels/update.hpp"
#include "runtime/partition/partition.hpp"
#include "runtime/partition/push_counter.hpp"
#include "runtime/partition/row_format.hpp"
#include "runtime/wire/backup_log.hpp"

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

/// One shard's rows of a table, and the rule that updates them. It does no I/O. A row takes memory from its admission
/// until it expires, and is updated whole or not at all.
///
/// Each row has a *stamp*, the time of its last update. Whether it has expired follows from that alone, so neither a
/// backup nor an incremental checkpoint is told of it, and a sweep may free its memory later.
class RowStore final : public Partition {
 public:
  /// Its rows count against `budget`, which it borrows. That is also their limit, unless `max_bytes` is above 0.
  RowStore(const TableSpec& spec, std::uint64_t max_bytes, RowBudget& budget);
  ~RowStore() override { budget_.used_bytes -= bytes(); }

  [[nodiscard]] const RowFormat& format() const { return format_; }
  [[nodiscard]] const Records& records() const { return records_; }

  [[nodiscard]] std::uint64_t bytes() const { return records_.size() * row_bytes(); }

  void read(std::span<const std::byte> keys, float* rows) const;
  /// One update, from one push or from a round's in rank order. `position` is the samples before it. Time passes by a
  /// clock if it `leads`: no worker had ended its clock yet.
  void apply(std::span<RowPush* const> pushes, std::uint64_t position, std::size_t workers, bool leads);

  /// For a backup: stores rows and counts as its primary has them at `time`. Throws Error if they are malformed.
  void put(const RowChanges& given, RowTime time);
  /// For a new backup, which must be given the units from the last down: a sweep moves rows only that way.
  void append_unit(std::size_t unit, RowChanges& to) const;

  /// A backup must take whatever its primary had room for.
  bool is_unlimited = false;
  /// If this is set, apply() adds to it each record with its stamp, and each count, as those are stored.
  RowChanges* changes = nullptr;

  void reset() override;
  std::uint64_t install(const Block& block) override;
  void copy(std::size_t unit, const Selection& selection, std::deque<Block>& to) const override;
  [[nodiscard]] RowTime time() const override { return time_; }
  /// The counter's pages, and then the rows.
  [[nodiscard]] std::size_t units() const override { return counter_.pages() + records_.size(); }

 private:
  enum class Fate : std::uint8_t { applied, counted, refused, no_room };
  using Stamp = std::uint64_t;

  [[nodiscard]] std::size_t first_selected(std::size_t unit, std::size_t end,
                                           const Selection& selection) const override;
  static void note(Fate fate, RowPush& push);
  void apply_singly(RowPush& push, Stamp stamp);
  void apply_mean(std::span<RowPush* const> pushes, std::uint64_t samples, Stamp stamp);
  [[nodiscard]] Fate update(const float* increment, std::size_t place, std::uint32_t pushes, Stamp stamp);
  [[nodiscard]] Fate admit(RowKey key, std::size_t place, std::uint32_t pushes, Stamp stamp);
  [[nodiscard]] bool step_draft(const float* gradient);
  [[nodiscard]] std::uint64_t row_bytes() const {
    return records_.record_bytes() + Records::index_bytes + sizeof(Stamp);
  }
  [[nodiscard]] bool has_room() const;
  [[nodiscard]] bool has_expired(Stamp stamp, std::uint64_t now) const;
  [[nodiscard]] bool is_live(std::size_t place) const;
  [[nodiscard]] Fate keep_draft(RowKey key, std::size_t place, Stamp stamp);
  void set_count(std::size_t place, PushCounter::Entry entry);
  void append_record(const float* record, Stamp stamp, RowChanges& to) const;
  void sweep();

  std::string name_;
  Plan plan_;
  RowFormat format_;
  std::uint64_t max_bytes_;
  RowBudget& budget_;
  Records records_;
  std::deque<Stamp> stamps_;  // By place. They lie apart, so that a scan is quick.
  PushCounter counter_;
  RowTime time_;
  std::size_t swept_ = 0;
  Records mean_;              // A pushed record, and then how many pushes it sums.
  std::vector<float> draft_;  // A record is updated here, and copied back if the result is sound.
  kernels::StepFactors factors_;
  std::optional<kernels::UpdateStep> step_;  // For those factors.
};

}  // namespace paceline
