#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/control/coordinator_role.hpp"

namespace paceline {

awaitable<void> Coordinator::serve() {
  hooks_.succession ? inherit(*hooks_.succession) : make_slots();
  const auto listening = listen(Address::parse(options().coordinator), Transport::tcp);
  hooks_.succession ? metrics_.reopen(job_.settings.metrics, Address::parse(listening).host)
                    : metrics_.open(options().metrics);
  const auto address = advertising().of(listening);
  const Hello own = hello();
  processes_.add({RoleKind::coordinator, 0, own.host, own.pid, address});
  if (hooks_.on_listening) hooks_.on_listening(listening);
  if (hooks_.succession) take_over(*hooks_.succession, address);
  if (!hooks_.succession) co_await start_job(address);
  co_await until(
      [this] { return is_over_ || (absent_.empty() && replicator_.is_idle() && (job_.has_ended() || is_alone())); });
  if (!job_.has_ended()) {
    co_await finish();
    throw eviction_error("the coordinator's process has left the job");
  }
  if (const auto& abort = std::get<JobState::Ended>(job_.operation).failure) throw abort->error();
  for (const auto& [rank, late] : job_.late_workers) turn_late_worker_away(rank, "the job has ended");
  send_to_all(shards_, Leave());
  co_await finish();
}

void Coordinator::make_slots() {
  const auto workers = options().workers;
  const auto shards = options().shards;
  if (workers < 1 || workers > max_workers || shards > max_shards) {
    throw input_error("a job has 1 to {} workers and up to {} shards", max_workers, max_shards);
  }
  if (options().min_workers < 1 || options().min_workers > workers) {
    throw input_error("min_workers is {}, but must be from 1 to the job's {}", options().min_workers, workers);
  }
  workers_.resize(workers);
  shards_.resize(std::size_t{shards} * options().shard_threads);
}

awaitable<void> Coordinator::start_job(std::string address) {
  const auto have_joined = [this] {
    return start_.workers.size() == options().workers && start_.shards.size() == shards_.size();
  };
  co_await until([&] { return have_joined() && rendezvous_.absent().empty(); }, options().timeouts.join,
                 [this] {
                   return fmt::format("{} did not join within {:g} s; start every role with this coordinator's address",
                                      fmt::join(absent(), ", "), seconds(options().timeouts.join));
                 });
  start_.settings = {options().min_workers, options().replicas, options().timeouts.wait.count(),
                     hooks_.workers_can_save, options().metrics};
  start_.shard_threads = options().shard_threads;
  start_.process = environment().process;
  replicator_.begin(std::move(address));
  dispatch(std::exchange(start_, {}));
  for (event::LateWorker& late : std::exchange(early_, {})) dispatch(std::move(late));
  report_change();
}

void Coordinator::dispatch(JobEvent event) {
  Transition result = next(std::move(job_), std::move(event));
  job_ = std::move(result.state);
  if (result.is_refused) throw out_of_turn();
  if (result.is_changed) replicator_.on_change();
  for (const Rank rank : result.admitted) {
    replicator_.on_link(*workers_[rank.value]);
    list(RoleKind::worker, rank.value, job_.workers.at(rank.value));
    result.lines.emplace_back(Severity::info, fmt::format("{} joins; the job has {} workers",
                                                          workers_[rank.value]->name(), members().size()));
  }
  for (auto& [kind, to, message] : result.messages) send(kind, to, std::move(message));
  for (const Rank rank : result.turned_away)
    turn_late_worker_away(rank, "the job declared another table meanwhile; join again");
  for (const auto& [kind, rank] : result.left) on_leave(kind, rank);
  for (const auto& [severity, line] : result.lines) say(severity, line);
  if (!result.lines.empty()) report_change();
  replicator_.advance();
}

void Coordinator::send(RoleKind kind, const std::vector<Rank>& to, Control message) {
  if (std::holds_alternative<View>(message)) waited_ = {};
  std::vector<std::weak_ptr<Peer>> peers;
  for (const Rank rank : to) {
    if (const Peer* peer = slots(kind)[rank.value]) peers.push_back(peer->weak());
  }
  replicator_.after_commit([peers = std::move(peers), bytes = std::make_shared<const std::string>(encode(message))] {
    for (const auto& weak : peers) {
      if (const auto peer = weak.lock()) peer->send(bytes);
    }
  });
}

void Coordinator::say(Severity severity, std::string line) {
  replicator_.after_commit([this, severity, line = std::move(line)] {
    if (severity == Severity::warning) events().record(EventLog::Mark{age(), line});
    log(severity, line);
  });
}

void Coordinator::report_change() {
  if (hooks_.on_change && !job_.has_ended()) replicator_.after_commit([this] { hooks_.on_change(status()); });
  replicator_.advance();
}

Duration Coordinator::wait_timeout() const {
  return job_.has_started() ? std::chrono::milliseconds(job_.settings.wait_ms) : options().timeouts.wait;
}

void Coordinator::on_message(Peer& peer, Control message) {
  if (const auto* hello = std::get_if<Hello>(&message)) return on_hello(peer, *hello);
  if (outcasts_.contains(&peer)) return;
  if (peer.kind() == RoleKind::client) {
    if (std::holds_alternative<Stop>(message)) return dispatch(Stop());
    if (!std::holds_alternative<RendezvousEntry>(message)) throw out_of_turn();
    return rendezvous_.on_entry(peer, std::get<RendezvousEntry>(message), options());
  }
  if (const auto* seen = std::get_if<StateSeen>(&message)) return replicator_.on_seen(peer, *seen);
  if (job_.has_started() && !is_member(peer) && !is_outsider(peer)) return;  // It has yet to hear that it is out.
  peer.kind() == RoleKind::shard ? on_shard_message(peer, std::move(message))
                                 : on_worker_message(peer, std::move(message));
}

void Coordinator::on_shard_message(const Peer& peer, Control message) {
  if (!job_.has_started()) throw out_of_turn();
  if (const auto* eviction = std::get_if<Eviction>(&message)) {
    if (job_.placement.partitions.contains(eviction->partition)) link_reports_.add(peer.rank(), *eviction);
    return;
  }
  // If either shard is at fault, that shows meanwhile, and the backup is still there to be promoted.
  if (const auto* news = std::get_if<BackupNews>(&message); news != nullptr && !news->failure.empty())
    return (void)backup_reports_.emplace(uptime() + options().timeouts.silence / 4,
                                         event::Message{RoleKind::shard, peer.rank(), *news});
  dispatch(event::Message{RoleKind::shard, peer.rank(), std::move(message)});
}

void Coordinator::on_worker_message(const Peer& peer, Control message) {
  const bool is_in = is_member(peer);
  if (const auto* progress = std::get_if<ProgressReport>(&message))
    return is_in ? on_progress(peer, *progress) : void();
  if (const auto* eviction = std::get_if<Eviction>(&message); is_in && eviction != nullptr) {
    // Only a link of a ring that is still in use counts.
    const bool is_in_use = job_.ring == JobState::Ring::whole || job_.ring == JobState::Ring::has_gap;
    if (is_in_use && eviction->epoch >= job_.ring_opened) lose(RoleKind::worker, eviction->rank.value, eviction->cause);
    return;
  }
  // Behind what has been decided, so that no call overtakes the view that it belongs to.
  if (auto to = is_in ? relayed_to(peer, message) : std::vector<Rank>(); !to.empty())
    return relay(to, std::move(message));
  if (is_in && std::holds_alternative<Arrival>(message) && job_.arrivals.size() + 1 == members().size()) just_left_ = 0;
  dispatch(event::Message{RoleKind::worker, peer.rank(), std::move(message)});
}

// One for a worker that has yet to find this coordinator waits for that.
void Coordinator::relay(std::vector<Rank> to, Control message) {
  std::erase_if(to, [this](Rank rank) { return rank.value >= workers_.size(); });
  const auto is_absent = [this](Rank rank) { return absent_.contains({RoleKind::worker, rank.value}); };
  if (!unrelayed_.empty() || std::ranges::any_of(to, is_absent))
    return (void)unrelayed_.emplace_back(std::move(to), std::move(message));
  send(RoleKind::worker, to, std::move(message));
  replicator_.advance();
}

void Coordinator::on_tick(Duration elapsed) {
  metrics_.on_tick(elapsed);
  note_pause();
  since_pause_ += elapsed;
  if (since_pause_ > options().timeouts.silence) pause_.reset();
  for (const auto& [member, time_left] : std::map(absent_)) {
    if (absent_.contains(member)) absent_[member] -= elapsed;
    if (time_left <= elapsed) give_up_on(member, "it did not come to the new coordinator");
  }
  // By then the living have come.
  if (const auto due = options().timeouts.silence / 20; uptime() >= due && uptime() - elapsed < due) {
    for (const auto& [member, time_left] : absent_) spawn(look_for(member));
  }
  for (auto& [to, message] : std::exchange(unrelayed_, {})) relay(std::move(to), std::move(message));
  if (const auto report = link_reports_.on_tick(elapsed)) judge(*report);
  while (!backup_reports_.empty() && backup_reports_.begin()->first <= uptime())
    dispatch(std::move(backup_reports_.extract(backup_reports_.begin()).mapped()));
  spare_awaited_for_ = job_.asked_for_spare ? spare_awaited_for_ + elapsed : Duration();
  if (spare_awaited_for_ > 2 * options().timeouts.silence) {
    spare_awaited_for_ = {};
    dispatch(event::NoSpare());
  }
  dispatch(event::Tick());
  since_leave_ += elapsed;
  if (since_leave_ > 2 * options().timeouts.silence) just_left_ = 0;
  check_barrier(elapsed);
}

awaitable<void> run_coordinator(Environment environment, Options options, CoordinatorHooks hooks,
                                std::weak_ptr<Role>* role) {
  const auto coordinator = std::make_shared<Coordinator>(std::move(environment), std::move(options), std::move(hooks));
  if (role != nullptr) *role = coordinator;
  co_await coordinator->run();
}

}  // namespace paceline
