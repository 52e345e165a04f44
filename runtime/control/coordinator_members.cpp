// How the coordinator lets workers and shards in, and judges that one is lost.
#include <fmt/format.h>

#include "runtime/control/coordinator_role.hpp"
#include "runtime/control/placement.hpp"

namespace paceline {
namespace {

// Leaves the process list, which can say more, the time to find a stuck worker first.
constexpr std::chrono::seconds cut_leeway{2};

}  // namespace

Identity Coordinator::identity_of(RoleKind kind, std::uint32_t rank) const {
  const auto threads = job_.has_started() ? job_.placement.shard_threads : options().shard_threads;
  return {kind, rank, kind == RoleKind::shard ? threads : 1};
}

std::string Coordinator::name_of(RoleKind kind, std::uint32_t rank) {
  return slots(kind)[rank] != nullptr ? slots(kind)[rank]->name() : identity_of(kind, rank).name();
}

bool Coordinator::is_member(const Peer& peer) const { return job_.members_of(peer.kind()).contains(peer.rank()); }

std::vector<std::string> Coordinator::absent() const {
  std::vector<std::string> names = rendezvous_.absent();
  if (job_.has_started() || !names.empty()) return names;
  for (const auto kind : {RoleKind::worker, RoleKind::shard}) {
    const bool is_shard = kind == RoleKind::shard;
    for (std::uint32_t rank = 0; rank < (is_shard ? shards_.size() : options().workers); ++rank) {
      if ((is_shard ? shards_ : workers_)[rank] == nullptr) names.push_back(identity_of(kind, rank).name());
    }
  }
  names.erase(std::unique(names.begin(), names.end()), names.end());
  return names;
}

Status Coordinator::status() const {
  const View& view = job_.view;
  const auto lacks_backup = [this](const auto& entry) {
    return !entry.second.is_whole && (entry.second.backup || job_.settings.replicas == 2);
  };
  return {options().job,
          processes_.processes(),
          absent(),
          view.lost,
          view.shards_lost,
          view.coordinators_lost,
          static_cast<std::uint32_t>(std::ranges::count_if(job_.placement.partitions, lacks_backup)),
          std::ranges::all_of(job_.placement.partitions, [](const auto& entry) { return entry.second.is_whole; })};
}

void Coordinator::list(RoleKind kind, std::uint32_t rank, const JobState::Member& member) {
  const auto threads = identity_of(kind, rank).threads;
  if (rank % threads == 0) processes_.add({kind, rank / threads, member.host, member.pid, member.address});
}

void Coordinator::unlist_shard(std::uint32_t rank) { processes_.on_shard_gone(rank / job_.placement.shard_threads); }

void Coordinator::turn_late_worker_away(Rank rank, std::string_view why) {
  if (Peer* peer = std::exchange(workers_[rank.value], nullptr)) turn_away(*peer, {RoleKind::worker, rank.value}, why);
}

// `cause` names the member.
void Coordinator::lose(RoleKind kind, std::uint32_t rank, const std::string& cause) {
  if (absent_.erase({kind, rank}) > 0) replicator_.on_lost(kind, rank);
  if (ending() || !job_.members_of(kind).contains(rank)) return replicator_.advance();
  last_loss_ = cause;
  if (kind == RoleKind::shard) {
    link_reports_.on_shard_lost(rank);
    unlist_shard(rank);
    dispatch(ShardLost{rank, cause});
  } else {
    evict(Rank{rank}, cause);
  }
  if (job_.has_ended()) return replicator_.advance();
  replicator_.after_commit([this, kind, rank] {
    if (Peer* peer = std::exchange(slots(kind)[rank], nullptr)) {
      replicator_.on_lost(kind, rank);
      peer->dismiss();
    }
  });
  report_change();
}

void Coordinator::evict(Rank rank, const std::string& cause) {
  if (job_.has_ended()) return;
  const auto remaining = members().size() - 1;
  replicator_.on_change();
  replicator_.after_commit([this, rank, cause] { events().record(EventLog::Eviction{age(), rank, cause}); });
  // Those that have just left would have been enough: the job is at its end.
  if (remaining + just_left_ < job_.settings.min_workers) {
    const auto failure = job_.failure_after_save.value_or(
        Abort{fmt::format("{}; that leaves {} of the {} needed", cause, remaining, job_.settings.min_workers)});
    dispatch(event::Failure{failure, remaining > 0 && job_.settings.workers_can_save});
    if (job_.has_ended()) return;
  }
  processes_.on_eviction(rank);
  dispatch(Eviction{rank, cause});
  replicator_.after_commit(
      [this, line = job_.failure_after_save
                        ? fmt::format("{}; too few workers are left, so the job saves and stops", cause)
                        : fmt::format("{}; the job goes on with {} of its workers", cause, remaining)] {
        log(Severity::warning, line);
      });
}

// A shard that is cut off from most of the workers, while we still hear those, is the one at fault.
void Coordinator::judge(const LinkReports::Report& report) {
  const auto alive = std::ranges::count_if(report.unheard, [this](Rank rank) {
    const Peer* worker = job_.is_member(rank) ? workers_[rank.value] : nullptr;
    return worker != nullptr && !worker->is_silent(options().timeouts.silence);
  });
  // One link says nothing of its ends, but with a backup the job's last worker can go on.
  if (2 * alive <= std::ssize(members()) || (alive == 1 && !can_do_without(job_, report.shard))) {
    for (const auto& [rank, cause] : report.lost) lose(RoleKind::worker, rank.value, cause);
    return;
  }
  lose(RoleKind::shard, report.shard,
       fmt::format("lost {}: it is cut off from {} of the {} workers, which are alive; it says: {}",
                   name_of(RoleKind::shard, report.shard), alive, members().size(), report.lost.begin()->second));
}

void Coordinator::on_hello(Peer& peer, Hello hello) {
  const bool is_shard = hello.kind == RoleKind::shard;
  const bool is_ours = hello.job == options().job;
  const JobState::Member member{hello.host,    hello.pid,
                                hello.process, is_shard ? hello.address : peer.link().info().remote_host,
                                hello.ballots, hello.can_start_shard};
  if (hello.kind == RoleKind::client) {
    if (!hello.job.empty() && !is_ours) return turn_away(peer, {hello.kind}, "it belongs to another job");
    peer.identify({RoleKind::client}, member.address);
    peer.send(status());
  } else if (hello.rejoins && is_ours) {
    on_rejoin(peer, hello);
  } else if (hello.rank == Options::next_rank && is_shard && is_ours) {
    on_late_shard(peer, member);
  } else if (hello.rank == Options::next_rank && !is_shard) {
    hello.rank = static_cast<std::uint32_t>(workers_.size());
    if (job_.has_ended()) return turn_away(peer, {hello.kind, hello.rank}, "the job has ended");
    if (hello.rank < max_workers && is_ours) workers_.push_back(nullptr);
    if (!admit(peer, hello, workers_)) return;
    const event::LateWorker late{Rank{hello.rank}, member};
    job_.has_started() ? dispatch(late) : early_.push_back(late);
  } else if (is_ours && hello.rank < slots(hello.kind).size() && slots(hello.kind)[hello.rank] == nullptr &&
             (job_.has_started() || (!is_shard && hello.rank >= options().workers))) {
    turn_away(peer, {hello.kind, hello.rank},
              fmt::format("that rank was used; join as a late {}", to_string(hello.kind)));
  } else if (admit(peer, hello, slots(hello.kind))) {
    (is_shard ? start_.shards : start_.workers)[hello.rank] = member;
    list(hello.kind, hello.rank, member);
    replicator_.on_link(peer);
  }
}

void Coordinator::on_late_shard(Peer& peer, const JobState::Member& member) {
  const auto rank = job_.next_shard;
  if (!job_.has_started() || job_.has_ended() || job_.view.partitions.count == 0 ||
      rank >= max_shards * job_.placement.shard_threads) {
    return turn_away(peer, {RoleKind::shard, Options::next_rank}, "the job is not running, or takes no further shards");
  }
  shards_.resize(rank + 1);
  shards_[rank] = &peer;
  peer.identify(identity_of(RoleKind::shard, rank), member.address);
  list(RoleKind::shard, rank, member);
  replicator_.on_link(peer);
  dispatch(event::LateShard{member});
}

void Coordinator::on_leave(RoleKind kind, std::uint32_t rank) {
  kind == RoleKind::shard ? unlist_shard(rank) : processes_.on_leave(Rank{rank});
  absent_.erase({kind, rank});
  replicator_.after_commit([this, kind, rank] {
    if (Peer* peer = slots(kind)[rank]) peer->expect_end();
    replicator_.on_dead(kind, rank);  // It will never vote again.
  });
  if (kind == RoleKind::shard) return;
  ++just_left_;
  since_leave_ = {};
}

void Coordinator::on_progress(const Peer& peer, const ProgressReport& progress) {
  const auto stall = processes_.on_progress(Rank{peer.rank()}, progress);
  if (!stall) return;
  const auto text = fmt::format("{} is alive, but has made no progress at clock {} for {:.0f} s", peer.name(),
                                progress.clock.value, stall->seconds);
  if (stall->is_fatal) return lose(RoleKind::worker, peer.rank(), text + ", which is past the wait timeout");
  log(Severity::warning, fmt::format("{}; it will be evicted at {:g} s", text, seconds(wait_timeout())));
}

bool Coordinator::is_outsider(const Peer& peer) const {
  if (peer.kind() != RoleKind::worker) return peer.kind() == RoleKind::client;
  return job_.has_started() ? job_.late_workers.contains(Rank{peer.rank()}) : peer.rank() >= options().workers;
}

void Coordinator::on_peer_lost(Peer& peer, const Error& error) {
  const auto [kind, rank] = Key{peer.kind(), peer.rank()};
  const bool is_outside = is_outsider(peer);
  if (!is_outside && !job_.has_started()) return Role::on_peer_lost(peer, error);
  if (kind != RoleKind::client) slots(kind)[rank] = nullptr;
  const bool is_timely = peer.silent_for() < options().timeouts.silence / 2;
  rendezvous_.on_lost(peer);
  outcasts_.erase(&peer);
  peer.dismiss();
  if (is_outside && kind == RoleKind::worker) {
    std::erase_if(early_, [gone = Rank{rank}](const event::LateWorker& late) { return late.rank == gone; });
    dispatch(Eviction{Rank{rank}});
  }
  if (is_outside) return;
  note_pause();
  replicator_.on_lost(kind, rank, is_timely && !pause_);
  lose(kind, rank, error.what());
}

void Coordinator::check_barrier(Duration elapsed) {
  waited_ = job_.arrivals.empty() && job_.unconfirmed.empty() ? Duration() : waited_ + elapsed;
  if (job_.has_ended()) return;
  if (!job_.unconfirmed.empty() && waited_ > std::max<Duration>(wait_timeout(), 2 * options().timeouts.silence)) {
    const auto shard = name_of(RoleKind::shard, *job_.unconfirmed.begin());
    dispatch(event::Failure{{fmt::format("{} did not take up a view; look at that process", shard)}});
  } else if (job_.unconfirmed.empty() && waited_ > wait_timeout() + cut_leeway) {
    auto absent = members();
    std::erase_if(absent, [this](Rank rank) { return job_.arrivals.contains(rank); });
    const auto is_held_up = [this](Rank rank) { return processes_.is_held_up(rank); };
    // Those get their time once the others are gone, but only once, since the arrived have a deadline too.
    if (spared_in_ != job_.view.epoch && !std::ranges::all_of(absent, is_held_up)) std::erase_if(absent, is_held_up);
    spared_in_ = job_.view.epoch;
    waited_ = cut_leeway;
    for (const Rank rank : absent) {
      lose(RoleKind::worker, rank.value,
           fmt::format("{} kept the others waiting at a cut for {:g} s, which is the wait timeout",
                       name_of(RoleKind::worker, rank.value), seconds(wait_timeout())));
    }
  }
}

}  // namespace paceline
