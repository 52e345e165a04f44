#pragma once

#include "runtime/partition/partition.hpp"
#include "runtime/wire/peer.hpp"

namespace paceline {

class WorkerRole;

/// What a worker's dense and sparse tables share. Its role owns it. Worker's executor only.
class DeclaredTable {
 public:
  DeclaredTable(WorkerRole& role, std::size_t index, TableSpec spec)
      : role_(role), index_(index), spec_(std::move(spec)) {}
  DeclaredTable(const DeclaredTable&) = delete;
  DeclaredTable& operator=(const DeclaredTable&) = delete;
  virtual ~DeclaredTable() = default;

  [[nodiscard]] WorkerRole& role() const { return role_; }
  [[nodiscard]] std::size_t index() const { return index_; }
  [[nodiscard]] const TableSpec& spec() const { return spec_; }
  [[nodiscard]] Clock clock() const { return clock_; }
  [[nodiscard]] std::uint64_t samples() const { return samples_; }
  void set_samples(std::uint64_t samples) { samples_ = samples; }
  /// What this worker owns of it, if anything, and then its backup of a neighbour's.
  [[nodiscard]] virtual std::vector<std::shared_ptr<Partition>> partitions() const { return {}; }

  /// True once for each plan that it has had.
  bool take_news_of_plan() { return std::exchange(plan_is_new_, false); }

  [[nodiscard]] bool is_busy() const { return busy_; }
  /// Throws Error if an operation is under way.
  void require_idle() const {
    if (busy_) throw input_error("table '{}' has an operation under way; finish that first", spec_.name);
  }

  /// At a view.
  virtual void set_clock(Clock clock) = 0;
  /// Throws Error if the message cannot be right.
  virtual void on_message(Peer& peer, const Header& header, Lease lease) = 0;
  /// See Router::Hooks.
  virtual void on_shard_lost(std::uint32_t owner, bool may_still_write) = 0;
  virtual void on_shard_linked(std::uint32_t owner) = 0;

  [[nodiscard]] virtual Activity activity() const = 0;

 protected:
  WorkerRole& role_;
  std::size_t index_;
  TableSpec spec_;
  Clock clock_;
  std::uint64_t samples_ = 0;
  bool busy_ = false;
  bool plan_is_new_ = true;
};

}  // namespace paceline
