#include "runtime/control/state_replicator.hpp"

namespace paceline {

void StateReplicator::inherit(Council council, std::uint64_t term) {
  council_ = {term, 0, std::move(council.voters), std::move(council.previous)};
  on_lost(RoleKind::coordinator, 0);
}

std::optional<Voter> StateReplicator::voter_for(Key key) const {
  for (const Voter& voter : council_.all_voters()) {
    if (Key(voter.kind, voter.rank) == key) return voter;
  }
  return std::nullopt;
}

void StateReplicator::on_link(Peer& peer) {
  const Key key{peer.kind(), peer.rank()};
  Follower& follower = followers_[key] = {peer.weak()};
  if (announced_.term > 0) peer.send(announced_);
  if (council_.index > 0 && voter_for(key)) send_copy(follower);
}

void StateReplicator::on_seen(const Peer& peer, StateSeen seen) {
  followers_[{peer.kind(), peer.rank()}].seen = seen.index;
  advance();
}

void StateReplicator::on_lost(RoleKind kind, std::uint32_t rank, bool has_just_closed) {
  Follower& follower = followers_[{kind, rank}];
  follower.is_lost = true;
  follower.parts.clear();
  const auto voter = voter_for({kind, rank});
  if (!has_just_closed || !voter) return;
  follower.is_in_doubt = true;
  role_.spawn(probe({kind, rank}, job_.dialable(voter->address)));
}

void StateReplicator::on_dead(RoleKind kind, std::uint32_t rank) { followers_[{kind, rank}].is_dead = true; }

awaitable<void> StateReplicator::probe(Key key, std::string address) {
  const bool is_refused = co_await role_.is_refused(address);
  followers_[key].is_in_doubt = false;
  followers_[key].is_dead |= is_refused;
  advance();
}

Standing StateReplicator::standing(const Voter& voter, bool is_hopeful) {
  if (voter.kind == RoleKind::coordinator && !address_.empty()) return Standing::agrees;
  const Follower& follower = followers_[{voter.kind, voter.rank}];
  if (follower.seen == council_.index) return Standing::agrees;
  if (follower.is_dead || (is_hopeful && follower.is_in_doubt)) return Standing::dead;
  if (follower.is_lost) return Standing::lost;
  return is_hopeful ? Standing::agrees : Standing::awaited;
}

void StateReplicator::advance() {
  if (std::exchange(is_advancing_, true)) return;
  while (!role_.ending() && !is_idle()) {
    if (!is_proposed_ && is_changed_) propose();
    if (!is_proposed_) {
      for (const auto& action : std::exchange(held_, {})) action();
    } else if (commits(council_, [this](const Voter& voter) { return standing(voter, false); })) {
      commit();
    } else {
      if (!commits(council_, [this](const Voter& voter) { return standing(voter, true); })) on_stuck_();
      break;
    }
  }
  is_advancing_ = false;
  role_.notify();
}

// One change of the voters at a time.
void StateReplicator::propose() {
  is_changed_ = false;
  is_proposed_ = true;
  proposed_ = std::exchange(held_, {});
  auto parts = parts_of(job_);
  parts_.resize(parts.size());
  for (std::size_t at = 0; at < parts.size(); ++at) {
    if (!parts_[at] || *parts_[at] != parts[at]) parts_[at] = std::make_shared<std::string>(std::move(parts[at]));
  }
  if (auto voters = choose_voters(job_, council_.voters, address_);
      council_.previous.empty() && voters != council_.voters) {
    council_.previous = std::exchange(council_.voters, std::move(voters));
  }
  ++council_.index;
  for (const Voter& voter : council_.all_voters()) send_copy(followers_[{voter.kind, voter.rank}]);
}

void StateReplicator::send_copy(Follower& follower) {
  const auto peer = follower.peer.lock();
  if (!peer || follower.is_lost) return;
  StateCopy copy{council_};
  follower.parts.resize(parts_.size());
  for (std::size_t at = 0; at < parts_.size(); ++at) {
    const bool has_it = std::exchange(follower.parts[at], parts_[at]) == parts_[at];
    copy.parts.push_back(has_it ? std::nullopt : std::optional(*parts_[at]));
  }
  peer->send(std::move(copy));
}

// The old voters have no say once this is committed, but the new ones learn that only from a further change.
void StateReplicator::commit() {
  is_proposed_ = false;
  is_changed_ |= !std::exchange(council_.previous, {}).empty();
  if (announced_.term != council_.term || announced_.voters != council_.voters) {
    announced_ = council_;
    const auto bytes = std::make_shared<const std::string>(encode(announced_));
    for (const auto& [key, follower] : followers_) {
      if (const auto peer = follower.peer.lock()) peer->send(bytes);
    }
  }
  for (const auto& action : std::exchange(proposed_, {})) action();
}

}  // namespace paceline
