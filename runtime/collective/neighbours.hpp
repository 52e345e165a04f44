#pragma once

#include "runtime/collective/group.hpp"

namespace paceline {

/// The other workers that this one has links to, and what they have said. A ring cannot go on without a member, so one
/// that has stopped while this worker steps on is found at once, rather than at a deadline.
class Neighbours {
 public:
  Neighbours(Router& router, const Group& group, std::function<void()> on_broken)
      : role_(router.role()), router_(router), group_(group), on_broken_(std::move(on_broken)) {}

  /// By rank; null where there is no link.
  [[nodiscard]] std::vector<Peer*>& slots() { return slots_; }
  [[nodiscard]] const std::vector<Peer*>& slots() const { return slots_; }
  [[nodiscard]] bool contains(const Peer& peer) const {
    return peer.rank() < slots_.size() && slots_[peer.rank()] == &peer;
  }
  /// Whether a link that was dialled in `epoch` is for a ring that has been closed.
  [[nodiscard]] bool is_outdated(Epoch epoch) const { return epoch <= closed_in_; }

  [[nodiscard]] bool is_broken() const { return is_broken_; }
  /// Stops all tables on the ring, until it has been closed.
  void break_ring();
  /// Waits until there is a link to another worker, while a ring is being opened. Both sides must call it. A late
  /// worker that cannot dial blames nobody.
  awaitable<Peer*> link_to(Rank rank, bool is_late);
  void on_message(Peer& peer, Control message);
  /// Waits for the neighbour to say where its weights of a table are.
  awaitable<RemoteSpan> weights_of(const Peer& peer, std::size_t table);

  /// Counts an operation on a table, and returns its number.
  std::uint64_t begin_operation(std::size_t table);
  /// Tells all neighbours that this worker goes to a cut, or leaves.
  void halt(bool for_good);
  /// Tells the coordinator that a link is lost, and report_again() tells the next one.
  void report(Rank rank, const Error& error);
  void report_again();

  /// Cuts the link to a worker that is evicted.
  void fence(Rank rank);
  /// Ends all links, and forgets them. What survivors have put lands whole.
  awaitable<void> close();

 private:
  /// Role::until, which throws PeerLost if the ring breaks first.
  awaitable<void> until(std::function<bool()> ready, std::function<std::string()> complaint);
  void check_halts();

  Role& role_;
  Router& router_;
  const Group& group_;
  std::function<void()> on_broken_;
  bool is_broken_ = false;
  bool failed_to_dial_ = false;
  std::vector<Peer*> slots_;
  std::map<std::pair<std::uint32_t, std::size_t>, RemoteSpan> weights_;  // By rank and table.
  std::map<std::uint32_t, Halt> halts_;                                  // The latest, by rank.
  std::vector<std::uint64_t> operations_;                                // By table.
  std::vector<Eviction> reports_;
  Epoch closed_in_;
};

}  // namespace paceline
