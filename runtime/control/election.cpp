#include "runtime/control/election.hpp"

#include <ranges>

namespace paceline {

using Stance = Vote::Stance;

void Election::on_council(Council council) {
  if (!search_) leader_.term = std::max(leader_.term, council.term);
  // Once a change of the voters is committed, it is announced without the old ones.
  if (council.version() > council_.version() || (council.version() == council_.version() && council.previous.empty()))
    council_ = std::move(council);
}

void Election::on_copy(StateCopy copy) {
  for (std::size_t at = 0; copy_ && at < std::min(copy.parts.size(), copy_->parts.size()); ++at) {
    if (!copy.parts[at]) copy.parts[at] = std::move(copy_->parts[at]);
  }
  on_council(copy.council);
  copy_ = std::move(copy);
}

void Election::follow(Leader leader) {
  leader_ = std::move(leader);
  if (!search_) return;
  const auto search = std::exchange(search_, nullptr);
  for (auto& [address, contact] : search->contacts) {
    if (contact.peer != nullptr) contact.peer->cut(running_error("the election is over"));
  }
}

void Election::search(Loss loss) {
  search_ = std::make_shared<Search>(Search{std::move(loss)});
  role_.spawn(probe_leader(search_));
  ask_all();
}

awaitable<void> Election::probe_leader(std::shared_ptr<Search> search) {
  search->is_leader_dead = co_await role_.is_refused(hooks_.dialable(leader_.address));
  if (search == search_) decide();
}

bool Election::is_us(const Voter& voter) const { return voter.kind == kind_ && voter.rank == role_.options().rank; }

// A coordinator that lives may count a voter whose link has just closed as dead, so nobody votes at once against it.
Stance Election::stance() const {
  if (!search_) return Stance::follows;
  const bool is_over = search_->is_leader_dead || search_->loss.silent_for + search_->waited >= silence();
  return is_over && !search_->has_won ? Stance::is_willing : Stance::doubts;
}

Vote Election::vote_on(const Ballot& ballot) {
  Vote vote{stance(), leader_.term, leader_.address, std::max(promised_, search_ ? search_->ballot : 0), council_};
  if (vote.stance != Stance::is_willing || ballot.term <= std::max(vote.promised, leader_.term)) return vote;
  vote.granted = vote.promised = promised_ = ballot.term;
  vote.copy = copy_;
  search_->ballot = 0;
  search_->stands_at = search_->waited + patience();
  return vote;
}

void Election::on_control(Peer& peer, Control message) {
  if (const auto* ballot = std::get_if<Ballot>(&message); ballot != nullptr && ballot->job == role_.options().job) {
    if (role_.ending()) return;
    peer.identify({RoleKind::client}, peer.link().info().remote_host);
    return peer.send(vote_on(*ballot));
  }
  auto* vote = std::get_if<Vote>(&message);
  if (vote == nullptr || !search_) throw out_of_turn();
  for (auto& [address, contact] : search_->contacts) {
    if (contact.peer != &peer) continue;
    on_council(vote->council);
    contact.is_asked = false;
    contact.vote = std::move(*vote);
    return decide();
  }
}

void Election::on_chunk(Peer& /*peer*/, const Header& /*header*/, Lease /*lease*/) { throw out_of_turn(); }

void Election::on_lost(Peer& peer, const Error& /*error*/) {
  peer.dismiss();
  if (!search_) return;
  for (auto& [address, contact] : search_->contacts) {
    if (contact.peer == &peer) contact = {};
  }
}

awaitable<void> Election::dial(std::shared_ptr<Search> search, std::string address) {
  Contact& contact = search->contacts[address];
  try {
    contact.peer = co_await role_.dial(hooks_.dialable(address), *this);
  } catch (const Refused&) {
    contact.is_refused = true;
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next tick tries again.
  }
  contact.is_dialling = false;
  if (contact.peer != nullptr && search != search_) contact.peer->cut(running_error("the election is over"));
  if (search != search_) co_return;
  if (contact.peer != nullptr) {
    contact.peer->identify({RoleKind::client}, address);
    contact.is_asked = true;
    contact.peer->send(Ballot{role_.options().job, search->ballot});
  }
  decide();
}

// The first coordinator takes no ballots, and probe_leader() speaks for it.
void Election::ask_all() {
  for (const Voter& voter : council_.all_voters()) {
    if (is_us(voter) || voter.kind == RoleKind::coordinator) continue;
    Contact& contact = search_->contacts[voter.address];
    const bool has_voted = search_->ballot > 0 && contact.vote && contact.vote->granted == search_->ballot;
    if (contact.peer != nullptr && !has_voted && !std::exchange(contact.is_asked, true)) {
      contact.peer->send(Ballot{role_.options().job, search_->ballot});
    } else if (contact.peer == nullptr && !contact.is_refused && !std::exchange(contact.is_dialling, true)) {
      role_.spawn(dial(search_, voter.address));
    }
  }
}

void Election::on_tick(Duration elapsed) {
  if (!search_) return;
  search_->waited += elapsed;
  decide();
  if (search_ && !role_.ending()) ask_all();
}

// After a long silence, the dead may have gone on without this process before they died.
bool Election::would_elect(const std::function<bool(const Contact&)>& agrees) const {
  const Loss& loss = search_->loss;
  const auto dead = trusts_refusals_ && !loss.was_paused && loss.silent_for + search_->waited < silence() / 2
                        ? Standing::dead
                        : Standing::lost;
  return elects(council_, [&](const Voter& voter) {
    if (is_us(voter)) return Standing::agrees;
    if (voter.kind == RoleKind::coordinator)
      return search_->is_leader_dead && leader_.term == 1 ? dead : Standing::lost;
    const Contact& contact = search_->contacts[voter.address];
    if (contact.is_refused) return dead;
    return agrees(contact) ? Standing::agrees : Standing::lost;
  });
}

bool Election::is_first_in_line() const {
  for (const Voter& voter : council_.all_voters()) {
    if (is_us(voter)) return search_->waited >= search_->stands_at;
    if (voter.kind == RoleKind::coordinator) continue;
    const Contact& contact = search_->contacts[voter.address];
    const bool is_passed = search_->waited >= patience() && (!contact.vote || contact.vote->stance == Stance::follows);
    if (!contact.is_refused && !is_passed) return false;
  }
  return false;
}

void Election::decide() {
  if (role_.ending() || search_->has_won) return;
  bool is_leader_followed = false;
  for (const auto& [address, contact] : search_->contacts) {
    if (!contact.vote || contact.vote->stance != Stance::follows) continue;
    if (contact.vote->leader_term > leader_.term)
      return hooks_.on_found(Leader{contact.vote->leader_term, contact.vote->leader});
    is_leader_followed = true;
  }
  const char* cause = search_->loss.error.what();
  // The others notice a silence up to a heartbeat later.
  const bool was_silent = search_->loss.silent_for >= silence();
  if (is_leader_followed && !search_->is_leader_dead && search_->waited > (was_silent ? silence() / 2 : patience()))
    return give_up(eviction_error("{}; the job goes on without this process", cause));
  if (search_->is_leader_dead && search_->waited > patience() &&
      !would_elect([](const Contact& /*any*/) { return true; }))
    return give_up(resumable_error("{}; too few of the job's processes are left to elect another", cause));
  const bool is_isolated = was_silent && search_->waited > silence() / 3 &&
                           !would_elect([](const Contact& each) { return each.vote.has_value(); });
  if (is_isolated || (search_->loss.silent_for + search_->waited > 2 * silence() && search_->waited > silence()))
    return give_up(resumable_error("{}; too few of the job's processes can be reached to elect another", cause));
  if (stance() == Stance::is_willing && is_first_in_line()) stand();
}

// A ballot goes out only when it would win, so that a voter is seldom bound to a candidate that fails.
void Election::stand() {
  Search& search = *search_;
  std::uint64_t highest = std::max({promised_, leader_.term, council_.term});
  for (const auto& [address, contact] : search.contacts) {
    if (contact.vote && (search.ballot == 0 || contact.vote->granted != search.ballot))
      highest = std::max(highest, contact.vote->promised);
  }
  if (search.ballot <= highest) {
    search.ballot = 0;
    if (!would_elect([](const Contact& each) { return each.vote && each.vote->stance == Stance::is_willing; })) return;
    search.ballot = highest + 1;
    ask_all();
  }
  const auto has_voted = [&](const Contact& each) { return each.vote && each.vote->granted == search.ballot; };
  if (!would_elect(has_voted)) return;
  const StateCopy* newest = copy_ ? &*copy_ : nullptr;
  Succession succession{.term = search.ballot, .cause = search.loss.error.what()};
  for (const Voter& voter : council_.all_voters()) {
    const Contact& contact = search.contacts[voter.address];
    if (contact.is_refused || (voter.kind == RoleKind::coordinator && search.is_leader_dead))
      succession.dead.push_back(voter);
    const auto& vote = contact.vote;
    if (!has_voted(contact) || !vote || !vote->copy) continue;
    const StateCopy* copy = &*vote->copy;
    if (newest == nullptr || copy->council.version() > newest->council.version()) newest = copy;
  }
  if (newest == nullptr) return give_up(resumable_error("{}; no other process has its state", succession.cause));
  succession.copy = *newest;
  succession.silent_for = search.loss.silent_for + search.waited;
  promised_ = search.ballot;
  search.has_won = true;
  hooks_.on_won(std::move(succession));
}

void Election::give_up(const Error& error) { role_.drop_out(search_->loss.was_paused ? search_->loss.error : error); }

}  // namespace paceline
