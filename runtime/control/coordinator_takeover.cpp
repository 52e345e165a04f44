// How a coordinator follows another, and how it finds that another may have followed it.
#include <fmt/format.h>

#include "runtime/control/coordinator_role.hpp"

namespace paceline {

void Coordinator::inherit(const Succession& succession) {
  job_ = job_state_in(succession.copy.parts);
  replicator_.inherit(succession.copy.council, succession.term);
  for (const Voter& voter : succession.dead) replicator_.on_dead(voter.kind, voter.rank);
  workers_.resize(job_.next_worker);
  shards_.resize(job_.next_shard);
  processes_ = ProcessList(wait_timeout());
}

// The last coordinator's neighbours most likely went with it, and any other member has the usual time.
void Coordinator::take_over(const Succession& succession, const std::string& address) {
  const auto last_process = job_.coordinator_process;
  const bool is_loss = succession.copy.council.term == 1 || !is_alone();
  dispatch(event::Takeover{environment().process, succession.wildcard_host, is_loss});
  for (const auto kind : {RoleKind::worker, RoleKind::shard}) {
    for (const auto& [rank, member] : job_.members_of(kind)) {
      list(kind, rank, member);
      const bool is_suspect = member.process == last_process && member.process != environment().process;
      absent_[{kind, rank}] = options().timeouts.silence / (is_suspect ? 10 : 1);
      if (is_suspect) spawn(look_for({kind, rank}));
    }
  }
  for (const Voter& voter : succession.copy.council.all_voters()) {
    if (!absent_.contains({voter.kind, voter.rank})) replicator_.on_lost(voter.kind, voter.rank);
  }
  for (const Voter& voter : succession.dead) give_up_on({voter.kind, voter.rank}, "its process has ended");
  const auto news = fmt::format("the coordinator is now at {} (pid {} on {})", address, hello().pid, hello().host);
  say(is_loss ? Severity::warning : Severity::info,
      is_loss ? fmt::format("{}; {} after {:.2f} s, and no update is lost", succession.cause, news,
                            seconds(succession.silent_for))
              : news);
  report_change();
}

awaitable<void> Coordinator::look_for(Key member) {
  if (!absent_.contains(member)) co_return;
  const auto& ballots = job_.members_of(member.first).at(member.second).ballots;
  if (ballots.empty()) co_return;
  const auto address = job_.dialable(ballots);
  const bool has_ended = co_await is_refused(address);
  if (has_ended) give_up_on(member, "its process has ended");
}

void Coordinator::give_up_on(Key member, std::string_view why) {
  if (!absent_.contains(member)) return;
  const auto [kind, rank] = member;
  lose(kind, rank, fmt::format("lost {}: {}", identity_of(kind, rank).name(), why));
}

// Whether it follows another, and no member is left in its process.
bool Coordinator::is_alone() const {
  const auto is_here = [this](const auto& entry) { return entry.second.process == job_.coordinator_process; };
  return hooks_.succession && std::ranges::none_of(job_.shards, is_here) && std::ranges::none_of(job_.workers, is_here);
}

// The others may have elected another, so this one fails nobody.
void Coordinator::on_stuck() {
  if (const auto* end = std::get_if<JobState::Ended>(&job_.operation); end != nullptr && !end->failure) {
    is_over_ = true;
    return;
  }
  drop_out(pause_.value_or(
      resumable_error("{}; the coordinator has lost most of the job's processes, so it stops", last_loss_)));
}

// One that has promised a later term can take no copy from us.
void Coordinator::on_rejoin(Peer& peer, const Hello& hello) {
  if (hello.promised > replicator_.term()) return drop_out(eviction_error("another coordinator is being elected"));
  const Rank rank{hello.rank};
  const auto cause = fmt::format("the job went on without {}", identity_of(hello.kind, hello.rank).name());
  if (absent_.erase({hello.kind, hello.rank}) == 0) {
    if (hello.kind == RoleKind::shard) peer.send(ShardLost{hello.rank, cause});
    if (hello.kind != RoleKind::shard)
      std::ranges::count(job_.evicted, rank) > 0 ? peer.send(Eviction{rank, cause}) : peer.send(Departure{{rank}});
    peer.identify({RoleKind::client}, peer.link().info().remote_host);
    return (void)outcasts_.insert(&peer);
  }
  slots(hello.kind)[hello.rank] = &peer;
  peer.identify(identity_of(hello.kind, hello.rank), job_.members_of(hello.kind).at(hello.rank).address);
  replicator_.on_link(peer);
  dispatch(event::Rejoin{hello.kind, hello.rank});
}

void Coordinator::note_pause() {
  if (const auto missed = missed_its_job()) std::tie(pause_, since_pause_) = std::pair(missed, Duration());
}

}  // namespace paceline
