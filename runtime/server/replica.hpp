#pragma once

#include <set>

#include "runtime/checkpoint/partition_service.hpp"
#include "runtime/control/coordinator_link.hpp"
#include "runtime/partition/row_store.hpp"
#include "runtime/server/backup_reader.hpp"
#include "runtime/server/served_table.hpp"

namespace paceline {

/// What the replicas on one thread of a shard share.
struct ShardContext {
  Role& role;
  CoordinatorLink& coordinator;
  RowBudget row_budget;
  std::vector<TableSpec> tables;  ///< With their present plans.
  View view;
  std::set<Rank> gone;  ///< The workers that have left or been evicted.
};

/// A shard's copy of one partition of every table, with its own links to the workers and to the other copy. It is a
/// backup until it is promoted, and never again after that.
class Replica : public std::enable_shared_from_this<Replica> {
 public:
  Replica(ShardContext& shard, std::uint32_t partition);

  [[nodiscard]] bool is_primary() const { return is_primary_; }
  /// Of the backup that it is, or has.
  [[nodiscard]] std::uint32_t backup_since() const { return backup_since_; }
  [[nodiscard]] bool has_workers() const;
  /// Of the sparse tables that go by the shard's budget.
  [[nodiscard]] std::uint64_t row_bytes() const;
  void add_to(EventLog::Traffic& traffic) const;

  void follow(Peer& primary, std::uint32_t backup_since);
  /// Makes it the primary if it is not, and gives it that backup.
  void lead(const Placement& placement);
  /// Takes up the shard's view, and calls `on_seen` once its backup has too.
  void on_view(std::function<void()> on_seen);
  /// Tells a new coordinator what the last had been told.
  void report_again();
  void on_eviction(Rank worker);
  void on_departure(Rank worker);

  /// The worker may come before the promotion, and then waits for that.
  [[nodiscard]] std::vector<Peer*>& slots_for_workers();
  void on_worker_linked(Peer& worker);
  void on_message(Peer& peer, Control message);
  [[nodiscard]] Reply read(Rank worker, Epoch epoch, const BackupRead& wanted) const;
  void on_table_message(Peer& peer, const Header& header, Lease lease);
  void on_peer_lost(Peer& peer, const Error& error);

  /// For subscribers. It is null unless this is the primary of a partition in use, and has that table.
  [[nodiscard]] ServedTable* readable(std::size_t index) const;
  /// Whether all of its tables are filled, and none is on its way to other owners.
  [[nodiscard]] bool is_settled() const { return view_.task == Task::resume && !is_loading_; }
  [[nodiscard]] bool has_trained() const;
  [[nodiscard]] Epoch epoch() const { return view_.epoch; }
  [[nodiscard]] std::vector<Rank> members() const;
  /// Whatever a subscriber has seen, the backup has.
  void when_backed_up(std::function<void()> action) { writer_.when_acknowledged(std::move(action)); }

  /// Ends its links. It must live until is_closed().
  void close();
  [[nodiscard]] bool is_closed() const;

 private:
  void begin(std::vector<TableSpec> specs, const View& view, PartitionRange range);
  void take_view(const View& view);
  void take_up(std::size_t index);
  void take_plan(const Replan& replan);
  [[nodiscard]] Reply change(const Request& request);
  [[nodiscard]] ServedTable& table(std::size_t index);
  void apply(BackupReader::Entry& entry);

  void promote(PartitionRange range);
  static awaitable<void> link_to_backup(std::shared_ptr<Replica> self, Identity backup, std::string address);
  void on_backup_progress();
  void report_backup(std::string failure);

  void on_call(Peer& worker, const Call& call);
  void relay(const std::vector<Rank>& to, const Control& message);
  void remove(Rank worker);
  void own_fault(const std::function<void()>& work);

  ShardContext& shard_;
  Role& role_;
  std::uint32_t partition_;
  PartitionRange range_;
  bool is_primary_ = false;
  std::uint32_t backup_since_ = 0;
  BackupWriter writer_;
  BackupReader reader_;
  bool is_copying_ = false;
  bool is_loading_ = false;  // From a Restart until the next view.
  std::optional<BackupNews> backup_news_;

  View view_;
  std::vector<TableSpec> specs_;
  std::map<std::size_t, std::unique_ptr<ServedTable>> tables_;  // Those that have ever been on shards.
  PartitionService service_;

  std::vector<Peer*> workers_;
  std::vector<std::weak_ptr<Peer>> links_;  // All that it has had.
  std::set<Rank> removed_;
  std::map<Rank, Eviction> reports_;                                   // Of lost links.
  std::vector<Caller> greetings_;                                      // That wait for the promotion.
  std::multimap<Rank, std::shared_ptr<const std::string>> unrelayed_;  // For workers that have yet to link.
};

}  // namespace paceline
