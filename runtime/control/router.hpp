#pragma once

#include <map>
#include <set>

#include "runtime/control/coordinator_link.hpp"

namespace paceline {

/// The coordinator has given up a process that an operation needed. At a barrier, it sets the task again.
struct PeerLost : Error {
  using Error::Error;
};

/// A worker's side of placement: a link to each partition's primary, which it replaces when a backup is promoted. It
/// keeps each call until that is answered, or the coordinator says that it never will be. A lost link alone decides
/// nothing, since a worker cannot tell a peer's death from its own eviction.
class Router {
 public:
  struct Pending {
    Identity callee;
    const Peer* link = nullptr;        ///< Null while it waits for one.
    std::shared_ptr<const Call> call;  ///< For as long as it may have to be sent.
    std::optional<Reply> reply;
    bool is_lost = false;
  };
  using Ticket = std::shared_ptr<Pending>;

  /// The first two are given a place in shards().
  struct Hooks {
    /// `may_still_write` to the memory that was exposed to it.
    std::function<void(std::uint32_t owner, bool may_still_write)> on_shard_lost;
    std::function<void(std::uint32_t owner)> on_shard_linked;
    std::function<void()> on_rejoin;
  };

  Router(Role& role, Hooks hooks);

  [[nodiscard]] Role& role() const { return role_; }
  [[nodiscard]] CoordinatorLink& coordinator() { return coordinator_; }
  /// The partitions that the tables' routes lead to, and the link to each. That is null during a failover.
  [[nodiscard]] PartitionRange partitions() const { return partitions_; }
  [[nodiscard]] const std::vector<Peer*>& shards() const { return shards_; }
  /// Of the shard that is a partition's primary.
  [[nodiscard]] std::string name_of(std::uint32_t partition) const;
  /// If that partition's primary is far, over TCP, and its backup is on this host: whom to call to reach the backup.
  [[nodiscard]] std::optional<Identity> near_backup_of(std::uint32_t partition) const;
  /// The view's members that have neither left nor been evicted since.
  [[nodiscard]] const std::vector<Rank>& workers() const { return workers_; }
  /// Whether a link that relays calls has been lost in this epoch.
  [[nodiscard]] bool has_lost_a_relay() const { return has_lost_a_relay_; }
  /// The longest that a partition has been out of reach, from the last word of its lost primary.
  [[nodiscard]] Duration longest_stall() const { return longest_stall_; }

  /// Waits for a link to every partition, and makes those of `range` the ones in use.
  awaitable<void> reach_shards(PartitionRange range);
  /// Until each has taken all control messages that were sent to it, or is lost.
  awaitable<void> flush_shards();
  void tell_shards(const Control& message);
  /// Of a link to another host over TCP, if there is one. See fit_to_link().
  awaitable<std::optional<LinkSpeed>> time_a_link();

  [[nodiscard]] std::uint64_t new_id() { return ++calls_; }
  /// A shard is named by its partition.
  Ticket start(Identity callee, Request request) { return start(std::vector{callee}, std::move(request)).front(); }
  /// Several callees must be workers. It crosses this worker's link once.
  std::vector<Ticket> start(const std::vector<Identity>& callees, Request request);
  /// Until it is answered or lost.
  awaitable<void> wait(const Ticket& ticket);
  /// Throws PeerLost, or the callee's Error.
  awaitable<Reply> finish(Ticket ticket);

  void on_reply(const Peer& peer, Reply reply);
  void on_view(const View& view);
  void on_placement(Placement placement);
  void on_workers_gone(std::vector<Rank> ranks);
  /// If the coordinator never says who is at fault, this worker drops out with that error.
  void on_link_lost(Peer& peer, const Error& error);
  void on_tick(Duration elapsed);

 private:
  struct PrimaryLink {
    std::uint32_t shard = 0;
    Peer* peer = nullptr;
    std::weak_ptr<Peer> last;  // To an earlier primary.
    bool is_ready = false;     // The shard has answered as the partition's primary.
    bool is_moot = false;
    std::optional<Error> failure;
    Duration failed_for{};
    std::optional<Microseconds> out_since;
  };

  void follow_placement();
  void drop(std::uint32_t partition, PrimaryLink& link);
  awaitable<void> link_to(std::uint32_t partition, std::shared_ptr<PrimaryLink> link);
  [[nodiscard]] Peer* way_to(const Identity& callee, const Request& request);
  void send_waiting();
  void give_up(const Peer* link);

  Role& role_;
  Hooks hooks_;
  CoordinatorLink coordinator_;
  Placement placement_;
  bool wants_links_ = false;
  bool is_reaching_ = false;
  std::optional<Error> dial_failure_;
  std::map<std::uint32_t, std::shared_ptr<PrimaryLink>> links_;  // By partition.
  PartitionRange partitions_;
  std::vector<Peer*> shards_;
  std::vector<Rank> workers_;
  Epoch epoch_;
  bool has_lost_a_relay_ = false;
  Duration longest_stall_{};
  std::uint64_t calls_ = 0;
  std::uint64_t relayed_ = 0;
  std::map<std::pair<std::uint64_t, std::uint32_t>, Ticket> pending_;  // By call, and the callee's rank.
};

}  // namespace paceline
