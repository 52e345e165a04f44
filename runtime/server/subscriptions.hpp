#pragma once

#include "runtime/server/replica.hpp"

namespace paceline {

/// A shard's side of its subscribers. They are no members: whatever one does or fails to do ends only its own link.
class Subscriptions {
 public:
  using Replicas = std::map<std::uint32_t, std::shared_ptr<Replica>>;
  static constexpr std::size_t max_subscribers = 512;

  /// It borrows all three.
  Subscriptions(const ShardContext& shard, const Placement& placement, const Replicas& replicas)
      : shard_(shard), placement_(placement), replicas_(replicas) {}

  [[nodiscard]] bool is_full() const { return subscribers_.size() >= max_subscribers; }
  void add(Peer& subscriber);
  /// Throws Error if the message cannot be right.
  void on_message(Peer& subscriber, Control message);
  void drop(Peer& subscriber);
  /// So that a frozen one does not hold up the shard's end.
  void drop_all();

 private:
  struct Reading {
    std::uint32_t table = 0;
    std::shared_ptr<Captures::Capture> capture;
  };

  [[nodiscard]] Directory directory(const DirectoryRequest& request) const;
  void on_request(Peer& subscriber, VersionRequest request);
  void on_request(Peer& subscriber, const ChunksRequest& request);
  [[nodiscard]] std::pair<Replica*, ServedTable*> find(std::uint32_t partition, std::uint32_t table) const;

  const ShardContext& shard_;
  const Placement& placement_;
  const Replicas& replicas_;
  std::map<Peer*, std::map<std::uint32_t, Reading>> subscribers_;  // Their readings are by partition.
};

}  // namespace paceline
