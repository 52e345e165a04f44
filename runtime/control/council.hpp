#pragma once

#include <functional>

#include "runtime/control/job_state.hpp"

/// Who votes, and how many are enough. docs/develop/internals.md gives the reasons, and spec/election.pml checks them.
namespace paceline {

/// So that the copies of a change do not grow in number with the job.
constexpr std::size_t max_voters = 9;

/// One role of each process, spread over the hosts. Those of `present` stay. The first coordinator gives its `address`,
/// and votes itself if no member shares its process.
[[nodiscard]] std::vector<Voter> choose_voters(const JobState& job, const std::vector<Voter>& present,
                                               const std::string& address);

enum class Standing : std::uint8_t {
  agrees,
  awaited,
  lost,  ///< It may be alive, on the other side of a split.
  dead,
};
using StandingOf = std::function<Standing(const Voter&)>;

/// A change counts once most voters have it or are dead. Half are enough if all the others are lost.
[[nodiscard]] bool commits(const Council& council, const StandingOf& standing);
/// A coordinator needs the votes of most. Half are enough if all the others are dead.
[[nodiscard]] bool elects(const Council& council, const StandingOf& standing);

}  // namespace paceline
