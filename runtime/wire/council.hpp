#pragma once

#include <algorithm>

#include "runtime/wire/view.hpp"

/// The messages that keep a coordinator's state on other processes, and that elect the next coordinator.
namespace paceline {

/// One role, which votes for its process.
struct Voter {
  RoleKind kind = RoleKind::shard;
  std::uint32_t rank = 0;
  std::string address;  ///< Where it takes ballots.

  friend bool operator==(const Voter&, const Voter&) = default;
};

/// The processes that hold the coordinator's state. Every member of the job is told of them.
struct Council {
  std::uint64_t term = 0;       ///< Each election raises it.
  std::uint64_t index = 0;      ///< Counts the changes of state within a term.
  std::vector<Voter> voters;    ///< In the order in which they stand for election.
  std::vector<Voter> previous;  ///< While the voters change, a quorum of these is needed too.

  [[nodiscard]] std::pair<std::uint64_t, std::uint64_t> version() const { return {term, index}; }
  /// With the previous ones, each once.
  [[nodiscard]] std::vector<Voter> all_voters() const {
    auto all = voters;
    std::ranges::copy_if(previous, std::back_inserter(all),
                         [this](const Voter& voter) { return std::ranges::count(voters, voter) == 0; });
    return all;
  }
};

/// Coordinator to a voter. A part is left out if the voter has it.
struct StateCopy {
  Council council;
  std::vector<std::optional<std::string>> parts;
};
struct StateSeen {
  std::uint64_t index = 0;
};

/// From a role that has lost its coordinator, to each voter. With a term of 0 it only asks how things stand.
struct Ballot {
  std::string job;
  std::uint64_t term = 0;
};
struct Vote {
  enum class Stance : std::uint8_t {
    follows,     ///< It has a coordinator: `leader`, of `leader_term`.
    doubts,      ///< It has lost that one, which may yet be alive.
    is_willing,  ///< It would vote.
  };

  Stance stance = Stance::follows;
  std::uint64_t leader_term = 0;
  std::string leader;
  std::uint64_t promised = 0;  ///< The highest term that it has voted in.
  Council council;
  std::uint64_t granted = 0;      ///< The ballot's term, if it gets this vote.
  std::optional<StateCopy> copy;  ///< With a vote.
};

}  // namespace paceline
