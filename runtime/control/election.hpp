#pragma once

#include "runtime/control/council.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// What a new coordinator starts from.
struct Succession {
  std::uint64_t term = 0;
  StateCopy copy;           ///< The newest among those who voted.
  std::vector<Voter> dead;  ///< Their addresses refuse connections.
  std::string cause;        ///< Of the last one's loss.
  Duration silent_for{};    ///< Since the last one was heard.
  std::string wildcard_host;
};

/// A member's side of failover. It keeps its copy of the coordinator's state and answers ballots. Once the coordinator
/// is lost, it asks the voters in each tick until there is another, and stands itself if it is the first of those that
/// answer. If there can be none, the role drops out.
class Election final : Peer::Handler {
 public:
  struct Leader {
    std::uint64_t term = 0;
    std::string address;
  };
  struct Hooks {
    std::function<std::string(const std::string&)> dialable;
    std::function<void(Leader)> on_found;
    std::function<void(Succession)> on_won;
  };
  /// How the last coordinator went.
  struct Loss {
    Error error;
    Duration silent_for{};
    bool was_paused = false;  ///< This process was, so it may have missed anything.
  };

  Election(Role& role, RoleKind kind, Hooks hooks) : role_(role), kind_(kind), hooks_(std::move(hooks)) {}

  /// A forwarder on the way to the coordinator may refuse connections while that lives.
  void distrust_refusals() { trusts_refusals_ = false; }
  [[nodiscard]] std::string listen(const Address& address) { return role_.listen(address, *this); }
  [[nodiscard]] std::uint64_t promised() const { return promised_; }
  [[nodiscard]] bool has_voters() const { return council_.term > 0; }

  void on_council(Council council);
  void on_copy(StateCopy copy);
  /// It ends a search.
  void follow(Leader leader);
  void search(Loss loss);
  void on_tick(Duration elapsed);

 private:
  struct Contact {
    Peer* peer = nullptr;
    bool is_dialling = false;
    bool is_refused = false;
    bool is_asked = false;
    std::optional<Vote> vote;
  };
  struct Search {
    Loss loss;
    Duration waited{};
    Duration stands_at{};
    bool is_leader_dead = false;
    bool has_won = false;
    std::uint64_t ballot = 0;
    std::map<std::string, Contact> contacts;  // By address.
  };

  void on_control(Peer& peer, Control message) override;
  void on_chunk(Peer& peer, const Header& header, Lease lease) override;
  void on_lost(Peer& peer, const Error& error) override;

  [[nodiscard]] Duration silence() const { return role_.options().timeouts.silence; }
  /// For a voter that is alive to answer.
  [[nodiscard]] Duration patience() const { return silence() / 10; }
  [[nodiscard]] bool is_us(const Voter& voter) const;
  [[nodiscard]] Vote::Stance stance() const;
  [[nodiscard]] Vote vote_on(const Ballot& ballot);
  [[nodiscard]] bool would_elect(const std::function<bool(const Contact&)>& agrees) const;
  [[nodiscard]] bool is_first_in_line() const;

  awaitable<void> probe_leader(std::shared_ptr<Search> search);
  awaitable<void> dial(std::shared_ptr<Search> search, std::string address);
  void ask_all();
  void decide();
  void stand();
  void give_up(const Error& error);

  Role& role_;
  RoleKind kind_;
  Hooks hooks_;
  Leader leader_;
  bool trusts_refusals_ = true;
  std::uint64_t promised_ = 0;
  Council council_;  // The newest that it has heard of.
  std::optional<StateCopy> copy_;
  std::shared_ptr<Search> search_;
};

}  // namespace paceline
