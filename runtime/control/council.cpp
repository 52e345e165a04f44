#include "runtime/control/council.hpp"

namespace paceline {
namespace {

struct Tally {
  Tally(const std::vector<Voter>& voters, const StandingOf& standing) : all(voters.size()) {
    for (const Voter& voter : voters) ++counts[standing(voter)];
  }

  std::size_t all;
  std::map<Standing, std::size_t> counts;
};

bool holds_for_both(const Council& council, const StandingOf& standing, const auto& is_enough) {
  return (council.voters.empty() || is_enough(Tally(council.voters, standing))) &&
         (council.previous.empty() || is_enough(Tally(council.previous, standing)));
}

}  // namespace

std::vector<Voter> choose_voters(const JobState& job, const std::vector<Voter>& present, const std::string& address) {
  std::vector<std::pair<Voter, const JobState::Member*>> roles;
  roles.reserve(job.shards.size() + job.workers.size());
  for (const auto& [rank, shard] : job.shards) roles.push_back({{RoleKind::shard, rank, shard.ballots}, &shard});
  for (const auto& [rank, worker] : job.workers) roles.push_back({{RoleKind::worker, rank, worker.ballots}, &worker});
  std::erase_if(roles, [](const auto& role) { return role.first.address.empty(); });
  const auto is_present = [&](const auto& role) { return std::ranges::count(present, role.first) > 0; };
  const auto is_beside_us = [&](const auto& role) { return role.second->process == job.coordinator_process; };
  std::ranges::stable_partition(roles, is_present);
  const bool is_alone = std::ranges::stable_partition(roles, is_beside_us).begin() == roles.begin();

  std::vector<Voter> voters;
  if (is_alone && !address.empty()) voters.push_back({RoleKind::coordinator, 0, address});
  std::set<std::string_view> processes;
  std::map<std::string_view, std::size_t> by_host;
  for (std::size_t most = 1; most <= max_voters; ++most) {
    for (const auto& role : roles) {
      const auto& [voter, member] = role;
      if (voters.size() == max_voters) break;
      if ((by_host[member->host] >= most && !is_present(role)) || !processes.insert(member->process).second) continue;
      ++by_host[member->host];
      voters.push_back(voter);
    }
  }
  // A shard stays until the job ends, and its loop has no program beside it.
  std::ranges::sort(
      voters, {}, [](const Voter& voter) { return std::tuple(voter.kind != RoleKind::shard, voter.kind, voter.rank); });
  return voters;
}

bool commits(const Council& council, const StandingOf& standing) {
  return holds_for_both(council, standing, [](Tally tally) {
    const auto twice = 2 * (tally.counts[Standing::agrees] + tally.counts[Standing::dead]);
    return twice > tally.all || (twice == tally.all && tally.counts[Standing::awaited] == 0);
  });
}

bool elects(const Council& council, const StandingOf& standing) {
  return holds_for_both(council, standing, [](Tally tally) {
    const auto votes = tally.counts[Standing::agrees];
    return 2 * votes > tally.all || (2 * votes == tally.all && votes == tally.counts[Standing::dead]);
  });
}

}  // namespace paceline
