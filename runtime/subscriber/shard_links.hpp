#pragma once

#include <set>

#include "runtime/wire/role.hpp"

namespace paceline {

/// A subscriber's links, and what it knows of where its table lies. It asks any shard for that, and the coordinator
/// only where the shards are, so it outlives both.
class ShardLinks : public Role {
 public:
  ShardLinks(Environment environment, Options options, std::vector<std::string> names)
      : Role(std::move(environment), std::move(options), {RoleKind::client}), names_(std::move(names)) {}

  /// Once it has connected.
  [[nodiscard]] const TableSpec& spec() const { return spec_; }

 protected:
  /// Returns once the job has the table. Throws Error if it is not going to, or that cannot be read.
  awaitable<void> find_table();
  /// The same after a request has failed. Throws Error if the job has ended.
  awaitable<void> find_table_again();
  /// By their place among the partitions. It is empty unless all can be reached.
  awaitable<std::vector<Peer*>> primaries();
  awaitable<void> next_tick();

  [[nodiscard]] PartitionRange partitions() const { return directory_.partitions; }
  [[nodiscard]] std::uint32_t table_index() const { return table_index_; }
  /// Rises whenever a link is lost. A Peer from before then may be gone.
  [[nodiscard]] std::uint64_t losses() const { return losses_; }

  virtual void on_reply(VersionReply reply) = 0;

 private:
  awaitable<Peer*> link_to(Identity shard, std::string address);
  awaitable<bool> ask_shards();
  awaitable<bool> ask_coordinator(Duration patience);
  awaitable<bool> has_job_ended();
  void take_table();

  void on_message(Peer& peer, Control message) final;
  void on_peer_lost(Peer& peer, const Error& error) final;
  void on_tick(Duration elapsed) final;
  [[nodiscard]] bool is_in_job() const final { return false; }

  std::vector<std::string> names_;
  TableSpec spec_;
  std::uint32_t table_index_ = 0;

  std::string job_;
  std::string coordinator_process_;
  std::string wildcard_host_;               // The coordinator's.
  std::map<std::string, Identity> shards_;  // By address.
  std::map<std::string, Peer*> links_;      // The same.
  std::set<std::string> failed_;            // They are asked last.
  std::optional<Status> status_;
  Directory directory_;
  std::uint64_t directories_ = 0;  // Received so far.
  std::uint64_t losses_ = 0;
  std::string last_failure_;
  Duration since_directory_{};
};

}  // namespace paceline
