#pragma once

#include <map>

#include "runtime/wire/role.hpp"

namespace paceline {

class WorkerRole;

/// Thrown out of a task at a cut when a member of the ring is gone.
struct RingBroken {};

/// The other workers that this one has links to, and what they have said. A ring cannot go on without a member, so one
/// that has stopped while this worker steps on is found at once, rather than at a deadline.
class Neighbours {
 public:
  explicit Neighbours(WorkerRole& role) : role_(role) {}

  /// By rank; null where there is no link.
  [[nodiscard]] std::vector<Peer*>& slots() { return slots_; }
  [[nodiscard]] const std::vector<Peer*>& slots() const { return slots_; }
  [[nodiscard]] bool contains(const Peer& peer) const {
    return peer.rank() < slots_.size() && slots_[peer.rank()] == &peer;
  }
  /// Whether a link that was dialled in `epoch` is for a ring that has been dismantled.
  [[nodiscard]] bool is_outdated(Epoch epoch) const { return epoch <= parted_in_; }

  void on_message(Peer& peer, Control message);
  /// Waits for the neighbour to say where its weights of a table are.
  awaitable<RemoteSpan> weights_of(const Peer& peer, std::size_t table);
  /// Role::until, which throws RingBroken if that comes first.
  awaitable<void> until(std::function<bool()> ready, std::function<std::string()> complaint);

  /// Counts an operation on a table, and returns its number.
  std::uint64_t begin_operation(std::size_t table);
  /// Tells all neighbours that this worker goes to a cut, or leaves.
  void halt(bool for_good);
  /// Cuts the link to a worker that is evicted.
  void fence(Rank rank);
  /// Ends all links, and forgets them. What survivors have put lands whole.
  awaitable<void> part();

 private:
  void check_halts();

  WorkerRole& role_;
  std::vector<Peer*> slots_;
  std::map<std::pair<std::uint32_t, std::size_t>, RemoteSpan> weights_;  // By rank and table.
  std::map<std::uint32_t, Halt> halts_;                                  // The latest, by rank.
  std::vector<std::uint64_t> operations_;                                // By table.
  Epoch parted_in_;
};

}  // namespace paceline
