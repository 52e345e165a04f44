#pragma once

#include "runtime/control/council.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// The coordinator's side of failover. It copies each change of the JobState to the voters, and holds back all that
/// follows from a change until a quorum has it. So a coordinator that has been replaced does nothing.
class StateReplicator {
 public:
  /// Borrows `job`. `on_stuck` hears that a change can get no quorum.
  StateReplicator(Role& role, const JobState& job, std::function<void()> on_stuck)
      : role_(role), job_(job), on_stuck_(std::move(on_stuck)) {}

  /// One of these comes first. `address` is the first coordinator's own.
  void begin(std::string address) { address_ = std::move(address); }
  void inherit(Council council, std::uint64_t term);
  [[nodiscard]] std::uint64_t term() const { return council_.term; }
  [[nodiscard]] bool is_idle() const { return !is_changed_ && !is_proposed_ && held_.empty(); }

  /// A member's link, which serves until it ends, even if the member is evicted.
  void on_link(Peer& peer);
  void on_seen(const Peer& peer, StateSeen seen);
  /// If its link `has_just_closed`, a refusal at its address counts as its death.
  void on_lost(RoleKind kind, std::uint32_t rank, bool has_just_closed = false);
  void on_dead(RoleKind kind, std::uint32_t rank);

  void on_change() { is_changed_ = true; }
  /// In order, once the state as it is now has been committed.
  void after_commit(std::function<void()> action) { held_.push_back(std::move(action)); }
  /// Call it after those two.
  void advance();

 private:
  using Key = std::pair<RoleKind, std::uint32_t>;
  using Part = std::shared_ptr<const std::string>;
  struct Follower {
    std::weak_ptr<Peer> peer;
    std::vector<Part> parts;  // That it has been sent.
    std::uint64_t seen = 0;
    bool is_lost = false;
    bool is_in_doubt = false;
    bool is_dead = false;
  };

  [[nodiscard]] std::optional<Voter> voter_for(Key key) const;
  [[nodiscard]] Standing standing(const Voter& voter, bool is_hopeful);
  void propose();
  void send_copy(Follower& follower);
  void commit();
  awaitable<void> probe(Key key, std::string address);

  Role& role_;
  const JobState& job_;
  std::function<void()> on_stuck_;
  std::string address_;
  Council council_{.term = 1};
  Council announced_;
  std::vector<Part> parts_;
  std::map<Key, Follower> followers_;
  bool is_changed_ = false;
  bool is_proposed_ = false;
  bool is_advancing_ = false;
  std::vector<std::function<void()>> proposed_;
  std::vector<std::function<void()>> held_;
};

}  // namespace paceline
