#pragma once

#include <map>
#include <set>

#include "runtime/wire/role.hpp"

namespace paceline {

/// The coordinator has given up a process that an operation needed. At a barrier, it sets the task again.
struct PeerLost : Error {
  using Error::Error;
};

/// A worker's side of placement: which link serves which owner in this epoch. It keeps each call until that is
/// answered, or the coordinator says that it never will be. A lost link alone decides nothing, since a worker cannot
/// tell a peer's death from its own eviction.
class Router {
 public:
  struct Pending {
    Identity callee;
    const Peer* link = nullptr;
    std::optional<Reply> reply;
    bool is_lost = false;
  };
  using Ticket = std::shared_ptr<Pending>;

  explicit Router(Role& role) : role_(role) {}

  [[nodiscard]] Role& role() const { return role_; }
  [[nodiscard]] Peer& coordinator() const { return *coordinator_; }
  /// Null for one that is lost, until its replacement is reached.
  [[nodiscard]] const std::vector<Peer*>& shards() const { return shards_; }
  [[nodiscard]] bool has_lost_a_shard() const { return !lost_shards_.empty(); }
  /// The view's members that have neither left nor been evicted since.
  [[nodiscard]] const std::vector<Rank>& workers() const { return workers_; }

  awaitable<void> reach_coordinator();
  /// Those that it has no link to. Afterwards they can relay to this worker.
  awaitable<void> reach_shards(const View& view);
  /// Only a role on the coordinator's host gives "every address" as its own.
  [[nodiscard]] std::string dialable(const std::string& address) const;
  /// Of a link to another host over TCP, if there is one. See fit_to_link().
  awaitable<std::optional<LinkSpeed>> time_a_link();

  [[nodiscard]] std::uint64_t new_id() { return ++calls_; }
  Ticket start(Identity callee, Request request) { return start(std::vector{callee}, std::move(request)).front(); }
  /// Several callees must be workers. It crosses this worker's link once.
  std::vector<Ticket> start(const std::vector<Identity>& callees, Request request);
  /// Until it is answered or lost.
  awaitable<void> wait(const Ticket& ticket);
  /// Throws PeerLost, or the callee's Error.
  awaitable<Reply> finish(Ticket ticket);

  void on_reply(const Peer& peer, Reply reply);
  void on_view(const View& view);
  void on_workers_gone(std::vector<Rank> ranks);
  /// Returns whether it had a link to that shard.
  bool on_shard_lost(std::uint32_t shard);
  /// If the coordinator never says who is at fault, this worker drops out with that error.
  void on_link_lost(const Error& error);
  void on_tick(Duration elapsed);

 private:
  [[nodiscard]] Peer* link_to(const Identity& callee);
  void give_up(const Peer* link);

  Role& role_;
  Peer* coordinator_ = nullptr;
  std::vector<Peer*> shards_;
  std::set<std::uint32_t> lost_shards_;  // For which the view has a dead address.
  std::vector<Rank> workers_;
  Epoch epoch_;
  std::uint64_t calls_ = 0;
  std::uint64_t relayed_ = 0;
  std::map<std::pair<std::uint64_t, std::uint32_t>, Ticket> pending_;  // By call, and the callee's rank.
  std::optional<Error> lost_link_;
  Duration lost_link_for_{};
};

}  // namespace paceline
