#pragma once

#include <algorithm>
#include <deque>
#include <memory>

#include "runtime/wire/calls.hpp"

namespace paceline {

/// One owner's share of a table, with its rule's state. It does no I/O. Every move of state is an Export of some
/// partitions, whose blocks are installed in others or written to a file.
class Partition {
 public:
  /// Which rows of a sparse table are wanted: those that were under `max_age` clocks old at its time `now`.
  struct Selection {
    std::uint64_t now = 0;
    std::uint64_t max_age = ~std::uint64_t{0};
  };

  /// The partition as it was when this was made. A *unit*, a chunk or a row, is copied only when it is taken or is
  /// about to change.
  class Export {
   public:
    explicit Export(std::shared_ptr<Partition> source)
        : source_(std::move(source)), is_pending_(source_->units(), true), selection_{source_->time().now} {
      source_->exports_.push_back(this);
    }
    Export(const Export&) = delete;
    Export& operator=(const Export&) = delete;
    ~Export() { std::erase(source_->exports_, this); }

    /// From now on it passes over the rows that had not changed for so many clocks.
    void skip_older_than(std::uint64_t clocks) { selection_.max_age = clocks; }

    [[nodiscard]] bool is_done() const { return copied_.empty() && next_unit_ == is_pending_.size(); }
    /// Empty at the end, or if it has passed over so many rows that the loop should have a turn.
    [[nodiscard]] std::optional<Block> next() {
      const auto end = std::min(is_pending_.size(), next_unit_ + (std::size_t{1} << 22));
      while (copied_.size() < 2 && next_unit_ < end) {  // The last block may have room.
        next_unit_ = source_->first_selected(next_unit_, end, selection_);
        if (next_unit_ < end) copy(next_unit_++);
      }
      if (copied_.empty()) return std::nullopt;
      Block block = std::move(copied_.front());
      copied_.pop_front();
      return block;
    }
    /// Whether updates have outrun its reader by 32 MiB of full blocks.
    [[nodiscard]] bool has_backlog() const {
      return is_being_read && copied_.size() > (std::size_t{32} << 20) / block_bytes;
    }

    bool is_being_read = false;

   private:
    friend Partition;
    void copy(std::size_t unit) {
      if (unit >= is_pending_.size() || !is_pending_[unit]) return;
      is_pending_[unit] = false;
      source_->copy(unit, selection_, copied_);
    }

    std::shared_ptr<Partition> source_;
    std::vector<bool> is_pending_;
    Selection selection_;
    std::size_t next_unit_ = 0;
    std::deque<Block> copied_;
  };

  Partition() = default;
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;
  virtual ~Partition() = default;

  /// Drops all but a dense table's weights.
  virtual void reset() = 0;
  /// Returns how many rows had no room. Throws Error if the block does not fit, or holds a bad number.
  virtual std::uint64_t install(const Block& block) = 0;

  /// One of these two must come before any change.
  void preserve(std::size_t unit) {
    for (Export* each : exports_) each->copy(unit);
  }
  void preserve_all() {
    for (std::size_t unit = 0; is_pinned() && unit < units(); ++unit) preserve(unit);
  }
  [[nodiscard]] bool is_pinned() const { return !exports_.empty(); }
  [[nodiscard]] bool has_backlog() const { return std::ranges::any_of(exports_, &Export::has_backlog); }

  /// The unit as it is now. It may add to the last block.
  virtual void copy(std::size_t unit, const Selection& selection, std::deque<Block>& to) const = 0;
  /// Only a sparse table keeps it.
  [[nodiscard]] virtual RowTime time() const { return {}; }

 private:
  /// Or `end`. It passes over only units of which copy() would give nothing.
  [[nodiscard]] virtual std::size_t first_selected(std::size_t unit, std::size_t /*end*/,
                                                   const Selection& /*selection*/) const {
    return unit;
  }
  [[nodiscard]] virtual std::size_t units() const = 0;

  std::vector<Export*> exports_;
};

}  // namespace paceline
