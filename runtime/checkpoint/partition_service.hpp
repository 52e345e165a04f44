#pragma once

#include "runtime/partition/dense_partition.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// An owner's side of moving state. Shards and workers both have one.
class PartitionService {
 public:
  /// What this role owns of a table, if anything, and then a ring member's backup.
  using Copies = std::vector<std::shared_ptr<Partition>>;
  using Find = std::function<Copies(std::uint32_t table)>;

  PartitionService(Role& role, Find find) : role_(role), find_(std::move(find)) {}

  void serve(const Caller& caller, const Request& request);
  /// Serves a Restart or an Install.
  [[nodiscard]] Reply change(const Request& request);
  /// Without a `pin`, all of that worker's.
  void unpin(Rank worker, std::optional<std::uint64_t> pin = {});
  [[nodiscard]] bool has_pins() const { return !pins_.empty(); }

  /// By table and whether it is a backup, from the task `close` until the new owners have them.
  std::map<std::pair<std::uint32_t, bool>, std::shared_ptr<DensePartition>> retired;

 private:
  struct Pinned;
  [[nodiscard]] std::shared_ptr<Partition> partition(std::uint32_t table, bool is_retired, bool is_backup) const;
  static awaitable<void> write_part(std::shared_ptr<Role> role, std::shared_ptr<Pinned> pinned, std::string draft,
                                    Reply reply, Caller caller);

  Role& role_;
  Find find_;
  std::map<std::pair<Rank, std::uint64_t>, std::shared_ptr<Pinned>> pins_;
};

}  // namespace paceline
