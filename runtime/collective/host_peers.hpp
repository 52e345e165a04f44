#pragma once

#include <map>

#include "runtime/wire/role.hpp"

namespace paceline {

/// A worker's links to the other workers of its host, in a job that has several hosts.
///
/// They are *whole* while all take the same steps. Once one goes to a cut, leaves or is lost, each does without the
/// others until the next epoch. Nothing here is ever reported to the coordinator: the shards see any real loss.
class HostPeers {
 public:
  HostPeers(Role& role, const View& view, std::function<void()> on_broken)
      : role_(role), view_(view), on_broken_(std::move(on_broken)) {}

  /// Until this is called, the worker takes no part.
  void listen();
  [[nodiscard]] const std::optional<HostSlot>& slot() const { return slot_; }

  /// At the task `open`, dials those that it lacks. When all workers have done so, both ends have each link.
  awaitable<void> connect();
  /// At the end of a barrier.
  void begin_epoch();

  /// In rank order, with this worker. Empty if it is alone.
  [[nodiscard]] const std::vector<Rank>& members() const { return members_; }
  /// Null if there is no link, as to this worker.
  [[nodiscard]] Peer* peer(Rank rank) const { return peers_.contains(rank) ? peers_.at(rank) : nullptr; }
  [[nodiscard]] bool contains(const Peer& other) const { return peer(Rank{other.rank()}) == &other; }
  [[nodiscard]] bool is_broken_in(Epoch epoch) const { return epoch <= broken_in_; }
  [[nodiscard]] bool is_whole() const { return !members_.empty() && !is_broken_in(view_.epoch); }

  /// Tells the others, so that none waits for this worker.
  void break_up();
  void on_hello(Peer& stranger, const Hello& hello);
  void on_message(Peer& from, const Control& message);
  /// It is evicted, or the link to it has ended.
  void drop(Rank rank);

 private:
  awaitable<void> dial(Rank rank, std::string address);
  [[nodiscard]] Transport transport() const;

  Role& role_;
  const View& view_;
  std::function<void()> on_broken_;
  std::optional<HostSlot> slot_;
  std::vector<Rank> on_host_;  // As of the last task `open`.
  std::vector<Rank> members_;
  std::map<Rank, Peer*> peers_;
  std::optional<Rank> awaited_;  // It has yet to answer our Hello.
  Epoch broken_in_;
};

}  // namespace paceline
