#include "runtime/control/coordinator.hpp"

#include <fmt/ranges.h>

#include "runtime/control/job_state.hpp"
#include "runtime/control/link_reports.hpp"
#include "runtime/control/process_list.hpp"
#include "runtime/control/rendezvous_server.hpp"

namespace paceline {
namespace {

// Leaves the process list, which can say more, the time to find a stuck worker first.
constexpr std::chrono::seconds cut_leeway{2};

// The I/O and the deadlines around JobState: it turns messages and losses into events, and sends what comes of them.
class Coordinator final : public Role {
 public:
  Coordinator(Environment environment, Options wanted, CoordinatorHooks hooks)
      : Role(std::move(environment), std::move(wanted), {RoleKind::coordinator}),
        hooks_(std::move(hooks)),
        processes_(options().timeouts.wait),
        link_reports_(options().timeouts.silence / 20) {}

  awaitable<void> run() { return start(serve()); }

 private:
  awaitable<void> serve() {
    make_slots();
    const auto address = listen(Address::parse(options().coordinator), Transport::tcp);
    const Hello own = hello();
    processes_.add({RoleKind::coordinator, 0, own.host, own.pid, address});
    if (hooks_.on_listening) hooks_.on_listening(address);
    co_await until([this] { return joined_ == options().workers + shards_.size() && rendezvous_.absent().empty(); },
                   options().timeouts.join,
                   [this] {
                     return fmt::format(
                         "{} did not join within {:g} s; start every role with this coordinator's address",
                         fmt::join(absent(), ", "), seconds(options().timeouts.join));
                   });
    dispatch(event::Start{options().workers, shard_addresses_, options().shard_threads});
    report_change();
    co_await until([this] { return std::holds_alternative<JobState::Ended>(job_.operation); });
    if (const auto& abort = std::get<JobState::Ended>(job_.operation).failure) throw Error(abort->cause, abort->kind);
    if (failure_after_save_) throw Error(*failure_after_save_);
    while (!late_processes_.empty()) turn_late_worker_away(late_processes_.begin()->first, "the job has ended");
    send_to_all(shards_, Leave());
    co_await finish();
  }

  void dispatch(JobEvent event) {
    Transition result = next(std::move(job_), std::move(event));
    job_ = std::move(result.state);
    if (result.is_refused) throw out_of_turn();
    for (const auto& [kind, to, message] : result.messages) {
      const auto& slots = kind == RoleKind::shard ? shards_ : workers_;
      std::vector<Peer*> peers(to.size());
      std::ranges::transform(to, peers.begin(), [&](Rank rank) { return slots[rank.value]; });
      send_to_all(peers, message);
      if (std::holds_alternative<View>(message)) waited_ = {};
    }
    for (const Rank rank : result.turned_away)
      turn_late_worker_away(rank, "the job declared another table meanwhile; join again");
    for (const Rank rank : result.admitted) {
      processes_.add(late_processes_.extract(rank).mapped());
      log(Severity::info,
          fmt::format("{} joins; the job has {} workers", workers_[rank.value]->name(), members().size()));
      report_change();
    }
    notify();
  }

  void make_slots() {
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
    shard_addresses_.resize(shards_.size());
  }

  [[nodiscard]] const std::vector<Rank>& members() const { return job_.view.members; }

  [[nodiscard]] std::vector<std::string> absent() const {
    std::vector<std::string> names = rendezvous_.absent();
    if (job_.has_started() || !names.empty()) return names;
    for (const auto kind : {RoleKind::worker, RoleKind::shard}) {
      const bool is_shard = kind == RoleKind::shard;
      for (std::uint32_t rank = 0; rank < (is_shard ? shards_.size() : options().workers); ++rank) {
        if ((is_shard ? shards_ : workers_)[rank] != nullptr) continue;
        names.push_back(Identity{kind, rank, is_shard ? options().shard_threads : 1}.name());
      }
    }
    names.erase(std::unique(names.begin(), names.end()), names.end());
    return names;
  }

  [[nodiscard]] Status status() const { return {options().job, processes_.processes(), absent(), job_.view.lost}; }

  void report_change() const {
    if (hooks_.on_change) hooks_.on_change(status());
  }

  void turn_late_worker_away(Rank rank, std::string_view why) {
    late_processes_.erase(rank);
    turn_away(*std::exchange(workers_[rank.value], nullptr), {RoleKind::worker, rank.value}, why);
  }

  // `cause` names the worker.
  void evict(Rank rank, const std::string& cause) {
    if (ending() || !job_.is_member(rank)) return;
    events().record(EventLog::Eviction{age(), rank, cause});
    const auto remaining = members().size() - 1;
    // Those that have just left would have been enough: the job is at its end.
    if (remaining + just_left_ < options().min_workers) {
      if (!failure_after_save_) {
        failure_after_save_ =
            running_error("{}; that leaves {} of the {} needed", cause, remaining, options().min_workers);
      }
      if (remaining == 0 || !hooks_.workers_can_save) return abort(*failure_after_save_);
      dispatch(Stop());
    }
    log(Severity::warning, failure_after_save_
                               ? fmt::format("{}; too few workers are left, so the job saves and stops", cause)
                               : fmt::format("{}; the job goes on with {} of its workers", cause, remaining));
    processes_.on_eviction(rank);
    dispatch(Eviction{rank, cause});
    std::exchange(workers_[rank.value], nullptr)->dismiss();
    report_change();
  }

  void replace(Peer& shard, const Error& error) {
    const auto rank = shard.rank();
    shard.send(Leave());  // Only its links to the workers may be dead.
    std::exchange(shards_[rank], nullptr)->dismiss();
    link_reports_.on_shard_lost(rank);
    processes_.on_shard_lost(rank);
    events().record(EventLog::Mark{age(), error.what()});
    dispatch(ShardLost{rank});
    log(Severity::warning, fmt::format("{}; its chunks are rebuilt from the workers' copies", error.what()));
    hooks_.replace_shard(rank);
  }

  // A shard that is cut off from most of the workers, while we still hear those, is the one at fault.
  void judge(const LinkReports::Report& report) {
    const auto alive = std::ranges::count_if(report.unheard, [this](Rank rank) {
      return job_.is_member(rank) && !workers_[rank.value]->is_silent(options().timeouts.silence);
    });
    // One link says nothing of its ends, but with a new shard the job's last worker can go on.
    if (2 * alive <= std::ssize(members()) || (alive == 1 && !hooks_.replace_shard)) {
      for (const auto& [rank, cause] : report.lost) evict(rank, cause);
      return;
    }
    Peer& shard = *shards_[report.shard];
    on_peer_lost(shard, running_error("lost {}: it is cut off from {} of the {} workers, which are alive; it says: {}",
                                      shard.name(), alive, members().size(), report.lost.begin()->second));
  }

  void on_hello(Peer& peer, Hello hello) {
    const bool is_shard = hello.kind == RoleKind::shard;
    const auto address = is_shard ? hello.address : peer.link().info().remote_host;
    if (hello.kind == RoleKind::client) {
      if (!hello.job.empty() && hello.job != options().job) {
        return turn_away(peer, {hello.kind}, "it belongs to another job");
      }
      peer.identify({RoleKind::client}, address);
      peer.send(status());
    } else if (hello.kind == RoleKind::worker && hello.rank == Options::next_rank) {
      hello.rank = static_cast<std::uint32_t>(workers_.size());
      if (hello.rank < max_workers && hello.job == options().job) workers_.push_back(nullptr);
      if (!admit(peer, hello, workers_)) return;
      late_processes_[Rank{hello.rank}] = {hello.kind, hello.rank, hello.host, hello.pid, address};
      dispatch(event::LateWorker{Rank{hello.rank}});
    } else if (!is_shard && hello.job == options().job && hello.rank < workers_.size() &&
               workers_[hello.rank] == nullptr && (job_.has_started() || hello.rank >= options().workers)) {
      turn_away(peer, {hello.kind, hello.rank}, "that rank was used; join as a late worker");
    } else if (admit(peer, hello, is_shard ? shards_ : workers_)) {
      ++joined_;
      if (hello.rank % hello.threads == 0)
        processes_.add({hello.kind, hello.rank / hello.threads, hello.host, hello.pid, address});
      if (is_shard) shard_addresses_[hello.rank] = hello.address;
      if (is_shard && job_.has_started()) dispatch(event::ShardJoined{hello.rank, hello.address});
    }
  }

  void on_message(Peer& peer, Control message) override {
    const auto* eviction = std::get_if<Eviction>(&message);
    const bool is_member = peer.kind() == RoleKind::worker && job_.is_member(Rank{peer.rank()});
    if (const auto* hello = std::get_if<Hello>(&message)) {
      on_hello(peer, *hello);
    } else if (peer.kind() == RoleKind::client) {
      if (std::holds_alternative<Stop>(message)) return dispatch(Stop());
      if (!std::holds_alternative<RendezvousEntry>(message)) throw out_of_turn();
      rendezvous_.on_entry(peer, std::get<RendezvousEntry>(message), options());
    } else if (peer.kind() == RoleKind::shard && job_.has_started() && eviction != nullptr) {
      link_reports_.add(peer.rank(), *eviction);
    } else if ((peer.kind() == RoleKind::shard) != std::holds_alternative<ViewSeen>(message)) {
      throw out_of_turn();
    } else if (const auto* progress = std::get_if<ProgressReport>(&message)) {
      if (is_member) on_progress(peer, *progress);
    } else if (is_member && eviction != nullptr) {  // Only a link of a ring that is still in use counts.
      const bool is_in_use = job_.ring == JobState::Ring::whole || job_.ring == JobState::Ring::has_gap;
      if (is_in_use && eviction->epoch >= job_.ring_opened) evict(eviction->rank, eviction->cause);
    } else if (!is_member || !relay(peer, message, workers_)) {
      const bool leaves = std::holds_alternative<Leave>(message);
      if (is_member && std::holds_alternative<Arrival>(message) && job_.arrivals.size() + 1 == members().size())
        just_left_ = 0;
      dispatch(event::Message{peer.rank(), std::move(message)});
      if (leaves) on_leave(peer);
    }
  }

  void on_leave(Peer& worker) {
    worker.expect_end();
    processes_.on_leave(Rank{worker.rank()});
    ++just_left_;
    since_leave_ = {};
  }

  void on_progress(const Peer& peer, const ProgressReport& progress) {
    const auto stall = processes_.on_progress(Rank{peer.rank()}, progress);
    if (!stall) return;
    const auto text = fmt::format("{} is alive, but has made no progress at clock {} for {:.0f} s", peer.name(),
                                  progress.clock.value, stall->seconds);
    if (stall->is_fatal) return evict(Rank{peer.rank()}, text + ", which is past the wait timeout");
    log(Severity::warning, fmt::format("{}; it will be evicted at {:g} s", text, seconds(options().timeouts.wait)));
  }

  [[nodiscard]] bool is_outsider(const Peer& peer) const override {
    return peer.kind() == RoleKind::client ||
           (peer.kind() == RoleKind::worker && late_processes_.contains(Rank{peer.rank()}));
  }

  void on_peer_lost(Peer& peer, const Error& error) override {
    const Rank rank{peer.rank()};
    if (is_outsider(peer)) {
      rendezvous_.on_lost(peer);
      if (peer.kind() == RoleKind::worker && late_processes_.erase(rank) > 0) {
        workers_[rank.value] = nullptr;
        dispatch(Eviction{rank});
      }
      peer.dismiss();
    } else if (peer.kind() == RoleKind::worker && job_.has_started()) {
      evict(rank, error.what());
    } else if (std::ranges::any_of(job_.tables, [](const auto& table) { return table.rows.has_value(); })) {
      abort(running_error("{}; no other process has its rows, so resume from a checkpoint", error.what()));
    } else if (!job_.tables.empty() && hooks_.replace_shard) {
      replace(peer, error);
    } else {
      Role::on_peer_lost(peer, error);
    }
  }

  void on_tick(Duration elapsed) override {
    if (const auto report = link_reports_.on_tick(elapsed)) judge(*report);
    dispatch(event::Tick());
    since_leave_ += elapsed;
    if (since_leave_ > 2 * options().timeouts.silence) just_left_ = 0;
    const auto empty_slot = std::ranges::find(shards_, nullptr);
    const bool awaits_shard =
        job_.is_published && job_.arrivals.size() == members().size() && empty_slot != shards_.end();
    shard_waited_ = awaits_shard ? shard_waited_ + elapsed : Duration();
    waited_ = job_.arrivals.empty() && job_.unconfirmed.empty() ? Duration() : waited_ + elapsed;
    if (shard_waited_ > options().timeouts.join) {
      abort(running_error("no shard came to replace shard {}", empty_slot - shards_.begin()));
    } else if (!job_.unconfirmed.empty() && waited_ > options().timeouts.wait) {
      abort(
          running_error("{} did not take up a view; look at that process", shards_[*job_.unconfirmed.begin()]->name()));
    } else if (waited_ > options().timeouts.wait + cut_leeway) {
      auto absent = members();
      std::erase_if(absent, [this](Rank rank) { return job_.arrivals.contains(rank); });
      const auto is_held_up = [this](Rank rank) { return processes_.is_held_up(rank); };
      // Those get their time once the others are gone, but only once, since the arrived have a deadline too.
      if (spared_in_ != job_.view.epoch && !std::ranges::all_of(absent, is_held_up)) std::erase_if(absent, is_held_up);
      spared_in_ = job_.view.epoch;
      waited_ = cut_leeway;
      for (const Rank rank : absent) {
        evict(rank, fmt::format("{} kept the others waiting at a cut for {:g} s, which is the wait timeout",
                                workers_[rank.value]->name(), seconds(options().timeouts.wait)));
      }
    }
  }

  CoordinatorHooks hooks_;
  ProcessList processes_;
  LinkReports link_reports_;
  RendezvousServer rendezvous_;
  JobState job_;

  std::vector<Peer*> workers_;  // By rank, which is never used twice.
  std::vector<Peer*> shards_;
  std::vector<std::string> shard_addresses_;
  std::size_t joined_ = 0;
  std::map<Rank, Status::Process> late_processes_;
  std::size_t just_left_ = 0;  // Since the last barrier, and not long ago.
  Duration since_leave_{};
  Duration waited_{};  // For the answers to a view.
  Duration shard_waited_{};
  Epoch spared_in_;
  std::optional<Error> failure_after_save_;
};

}  // namespace

awaitable<void> run_coordinator(Environment environment, Options options, CoordinatorHooks hooks,
                                std::weak_ptr<Role>* role) {
  const auto coordinator = std::make_shared<Coordinator>(std::move(environment), std::move(options), std::move(hooks));
  if (role != nullptr) *role = coordinator;
  co_await coordinator->run();
}

}  // namespace paceline
