#pragma once

#include <atomic>

#include "runtime/control/router.hpp"

namespace paceline {

/// The job's members as one worker knows them, their one barrier, and collectives on bytes between two barriers. Worker
/// describes those.
class Group {
 public:
  explicit Group(Router& router) : role_(router.role()), router_(router) {}

  /// The last. The worker's links and tables follow this.
  [[nodiscard]] const View& view() const { return view_; }
  /// The view's members, less those who were evicted since.
  [[nodiscard]] const std::vector<Rank>& survivors() const { return survivors_; }
  /// How many of those have not left either: the P by which shards scale a single push. Any thread may ask.
  [[nodiscard]] std::size_t live_workers() const { return live_workers_; }
  [[nodiscard]] std::uint32_t lost() const { return lost_; }
  /// This worker's place among the view's members.
  [[nodiscard]] std::uint32_t place() const;
  [[nodiscard]] bool is_in_collective() const { return is_in_collective_; }

  /// Waits for the next view. The first needs no `arrival`.
  awaitable<void> barrier(std::optional<Arrival> arrival, Duration limit, std::function<std::string()> complaint);

  /// Borrows `bytes` until it returns.
  awaitable<void> send(std::set<std::uint32_t> ranks, std::string_view bytes);
  awaitable<std::optional<std::string>> receive(Rank sender);
  /// A reduction has two halves, so that Python can run its function on a thread of its own. Unless the reply is final,
  /// it has the states, and this worker owes their `result`.
  awaitable<Reply> ask_for_reduction();
  void give_reduction(std::string result) { router_.start(Identity{RoleKind::coordinator}, Reduce{std::move(result)}); }

  void on_view(View view);
  /// A new coordinator lacks the arrival.
  void on_rejoin();
  /// Returns whether that is news.
  bool on_eviction(Rank rank);
  void on_departure(const std::vector<Rank>& ranks);
  void on_piece(const Caller& caller, Epoch epoch, Piece piece);

 private:
  void begin_collective();

  Role& role_;
  Router& router_;
  View view_;
  std::vector<Rank> survivors_;
  std::atomic<std::size_t> live_workers_ = 0;
  std::uint32_t lost_ = 0;
  bool awaits_view_ = false;
  std::optional<Arrival> arrival_;
  bool is_in_collective_ = false;

  std::map<std::uint32_t, std::uint64_t> pieces_sent_;  // By rank, in this epoch.
  std::map<Rank, std::uint64_t> pieces_taken_;
  std::deque<std::vector<Router::Ticket>> untaken_;
  std::map<std::tuple<Epoch, Rank, std::uint64_t>, std::pair<Caller, Piece>> mailbox_;  // Within the senders' windows.
};

}  // namespace paceline
