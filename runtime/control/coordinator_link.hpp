#pragma once

#include "runtime/control/election.hpp"

namespace paceline {

/// A worker's or a shard's link to the coordinator, whichever process that is in. If this role wins an election, it
/// runs the next one on its own loop.
class CoordinatorLink {
 public:
  /// `on_rejoin` sends again whatever the last coordinator had not answered.
  CoordinatorLink(Role& role, RoleKind kind, std::function<void()> on_rejoin);

  /// Reaches the first coordinator, and returns the Hello for it.
  awaitable<Hello> connect();
  /// At Options::address, or else on the route to the coordinator. Returns the address for others to dial.
  [[nodiscard]] std::string listen_for_peers();
  /// Only a role on the first coordinator's host gives "every address" as its own.
  [[nodiscard]] std::string dialable(const std::string& address) const;
  /// Where the coordinator is now.
  [[nodiscard]] const std::string& address() const { return address_; }
  [[nodiscard]] std::string name() const { return fmt::format("the coordinator ({})", address_); }

  /// Null during an election.
  [[nodiscard]] Peer* peer() const { return peer_; }
  /// During an election, it is dropped.
  void send(const Control& message) const {
    if (peer_ != nullptr) peer_->send(message);
  }

  /// Of a message from the coordinator. Returns whether that is all there is to do.
  [[nodiscard]] bool take(Control& message);
  void on_lost(const Error& error);
  void on_tick(Duration elapsed) { election_.on_tick(elapsed); }
  /// Once the role has ended. A coordinator that runs here ends with the job, or with the last member in its process.
  awaitable<void> await_own_coordinator();

 private:
  [[nodiscard]] std::string own_host() const;
  [[nodiscard]] std::string advertised(const std::string& listening) const;
  awaitable<void> widen_route();
  void search(const Error& error);
  void follow(const Election::Leader& leader);
  awaitable<void> rejoin();
  awaitable<void> lead(Succession succession);

  Role& role_;
  std::function<void()> on_rejoin_;
  Election election_;
  Peer* peer_ = nullptr;
  std::string address_;
  std::string route_;          // Our own host, as the first coordinator saw it.
  std::string wildcard_host_;  // Its host.
  bool is_on_its_host_ = false;
  bool is_confirmed_ = false;    // This coordinator has taken us in.
  Duration last_heard_at_{};     // From one that had.
  std::optional<Error> pause_;   // Of this process, since then.
  int fruitless_elections_ = 0;  // Since a coordinator last committed a change.
  std::size_t leading_ = 0;
  Signal has_led_;
};

}  // namespace paceline
