#include "runtime/control/coordinator.hpp"

#include <algorithm>
#include <set>

#include <fmt/ranges.h>

#include "runtime/control/job_state.hpp"
#include "runtime/control/link_reports.hpp"
#include "runtime/control/process_list.hpp"
#include "runtime/control/rendezvous_server.hpp"

namespace paceline {
namespace {

// Leaves the process list, which can say more, the time to find a stuck worker first.
constexpr std::chrono::seconds cut_leeway{2};

// Knows who is in the job, brings the workers together at cuts, and decides when it ends. No tensor passes through it.
class Coordinator final : public Role {
 public:
  Coordinator(Environment environment, Options wanted, CoordinatorHooks hooks)
      : Role(std::move(environment), std::move(wanted), {RoleKind::coordinator}),
        hooks_(std::move(hooks)),
        processes_(options().timeouts.wait),
        link_reports_(options().timeouts.silence / 20) {}

  awaitable<void> run() { return start(serve()); }

 private:
  struct Latecomer {
    Status::Process process;
    std::optional<Arrival> arrival;
    bool welcomed = false;
  };

  awaitable<void> serve() {
    open_seats();
    const auto address = listen(Address::parse(options().coordinator), Transport::tcp);
    const Hello own = hello();
    processes_.add({RoleKind::coordinator, 0, own.host, own.pid, address});
    if (hooks_.on_listening) hooks_.on_listening(address);
    co_await until([this] { return absent().empty(); }, options().timeouts.join,
                   [this] {
                     return fmt::format(
                         "{} did not join within {:g} s; start every role with this coordinator's address",
                         fmt::join(absent(), ", "), seconds(options().timeouts.join));
                   });
    agenda_ = std::make_unique<Agenda>(options().workers, shard_addresses_, options().shard_threads);
    report_change();
    while (!members().empty()) {
      co_await publish();
      co_await until([this] { return arrivals_.size() == members().size(); });
      if (!lost_shards_.empty()) co_await seat_replacements();
      if (members().empty()) break;
      if (agenda_->admits_at(arrivals_)) admit_latecomers();
      agenda_->advance(std::exchange(arrivals_, {}));
      if (agenda_->needs_a_broken_ring() && agenda_->break_ring()) tell_members(RingLost{});
    }
    if (failure_after_save_) throw Error(*failure_after_save_);
    while (!latecomers_.empty()) turn_latecomer_away(latecomers_.begin()->first, "the job has ended");
    tell_shards(Leave{});
    co_await finish();
  }

  awaitable<void> seat_replacements() {
    const auto empty_seat = [this] { return std::ranges::find(shards_, nullptr); };
    co_await until([&] { return empty_seat() == shards_.end(); }, options().timeouts.join,
                   [&] { return fmt::format("no shard came to replace shard {}", empty_seat() - shards_.begin()); });
    for (const auto rank : std::exchange(lost_shards_, {})) {
      shards_[rank]->send(Welcome{Rank{rank}, agenda_->tables()});
      agenda_->replace_shard(rank, shard_addresses_[rank]);
    }
  }

  void vacate(Peer& shard, const Error& error) {
    const auto rank = shard.rank();
    shard.send(Leave{});  // Only its links to the workers may be dead.
    shard.dismiss();
    link_reports_.on_shard_lost(rank);
    shards_[rank] = nullptr;
    lost_shards_.insert(rank);
    processes_.on_shard_lost(rank);
    events().record(EventLog::Mark{age(), error.what()});
    tell_members(ShardLost{rank});
    log(Severity::warning, fmt::format("{}; its chunks are rebuilt from the workers' copies", error.what()));
    hooks_.replace_shard(rank);
    notify();
  }

  void open_seats() {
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
    seen_.resize(shards_.size());
  }

  [[nodiscard]] const std::vector<Rank>& members() const { return agenda_->view().members; }

  [[nodiscard]] std::vector<std::string> absent() const {
    std::vector<std::string> names = rendezvous_.absent();
    if (agenda_ || !names.empty()) return names;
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

  [[nodiscard]] Status status() const {
    return {options().job, processes_.processes(), absent(), agenda_ ? agenda_->view().lost : 0};
  }

  void report_change() const {
    if (hooks_.on_change) hooks_.on_change(status());
  }

  void tell_members(const Control& message) {
    for (const Rank rank : members()) workers_[rank.value]->send(message);
  }

  // One that replaces another hears nothing until it is seated.
  void tell_shards(const Control& message) {
    for (std::uint32_t rank = 0; rank < shards_.size(); ++rank) {
      if (!lost_shards_.contains(rank)) shards_[rank]->send(message);
    }
  }

  // Shards first, so that none meets a request from an epoch that it has not heard of.
  awaitable<void> publish() {
    View for_shards = agenda_->view();
    for_shards.states.clear();
    tell_shards(for_shards);
    const auto laggard = [&]() -> const Peer* {
      for (std::uint32_t rank = 0; rank < shards_.size(); ++rank) {
        if (seen_[rank] != for_shards.epoch && !lost_shards_.contains(rank)) return shards_[rank];
      }
      return nullptr;
    };
    co_await until([&] { return laggard() == nullptr; }, options().timeouts.wait,
                   [&] { return fmt::format("{} did not take up a view; look at that process", laggard()->name()); });
    tell_members(agenda_->view());
    for (const auto rank : lost_shards_) tell_members(ShardLost{rank});  // The view still has its address.
    if (stop_asked_) tell_members(Stop{});
    published_ = for_shards.epoch;
    cut_waited_ = {};
    attend_to_latecomers();
  }

  void attend_to_latecomers() {
    if (!agenda_ || agenda_->tables().empty() || agenda_->view().task != Task::resume) return;
    bool any_waits = false;
    for (auto& [rank, latecomer] : latecomers_) {
      if (!std::exchange(latecomer.welcomed, true)) workers_[rank.value]->send(Welcome{rank, agenda_->tables()});
      any_waits |= latecomer.arrival.has_value();
    }
    if (any_waits) tell_members(CutRequest{});
  }

  void admit_latecomers() {
    for (const auto& [rank, latecomer] : std::map(latecomers_)) {
      if (!latecomer.arrival) continue;
      if (latecomer.arrival->clocks.size() != agenda_->tables().size()) {
        turn_latecomer_away(rank, "the job declared another table meanwhile; join again");
        continue;
      }
      latecomers_.erase(rank);
      agenda_->admit(rank);
      arrivals_[rank] = *latecomer.arrival;
      processes_.add(latecomer.process);
      log(Severity::info,
          fmt::format("{} joins; the job has {} workers", workers_[rank.value]->name(), members().size()));
      report_change();
    }
  }

  void turn_latecomer_away(Rank rank, std::string_view why) {
    latecomers_.erase(rank);
    turn_away(*std::exchange(workers_[rank.value], nullptr), {RoleKind::worker, rank.value}, why);
  }

  // `cause` names the worker.
  void evict(Rank rank, const std::string& cause) {
    if (ending() || !agenda_->is_member(rank)) return;
    events().record(EventLog::Eviction{age(), rank, cause});
    // Those that have just left would have been enough: the job is at its end.
    if (const auto remaining = members().size() - 1; remaining + just_left_ < options().min_workers) {
      if (!failure_after_save_) {
        failure_after_save_ =
            running_error("{}; that leaves {} of the {} needed", cause, remaining, options().min_workers);
      }
      if (remaining == 0 || !hooks_.workers_can_save) return abort(*failure_after_save_);
      ask_to_stop();
    }
    const Control eviction = Eviction{rank, cause};
    tell_shards(eviction);
    tell_members(eviction);
    std::exchange(workers_[rank.value], nullptr)->dismiss();
    agenda_->remove(rank, true);
    arrivals_.erase(rank);
    processes_.on_eviction(rank);
    if (agenda_->break_ring()) tell_members(RingLost{});
    log(Severity::warning, failure_after_save_
                               ? fmt::format("{}; too few workers are left, so the job saves and stops", cause)
                               : fmt::format("{}; the job goes on with {} of its workers", cause, members().size()));
    report_change();
    notify();
  }

  void ask_to_stop() {
    stop_asked_ = true;
    if (agenda_) tell_members(Stop{});
  }

  // A shard that is cut off from most of the workers, while we still hear those, is the one at fault.
  void judge(const LinkReports::Report& report) {
    const auto alive = std::ranges::count_if(report.unheard, [this](Rank rank) {
      return agenda_->is_member(rank) && !workers_[rank.value]->is_silent(options().timeouts.silence);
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
      latecomers_[Rank{hello.rank}].process = {hello.kind, hello.rank, hello.host, hello.pid, address};
      attend_to_latecomers();
    } else if (!is_shard && hello.job == options().job && hello.rank < workers_.size() &&
               workers_[hello.rank] == nullptr && (agenda_ || hello.rank >= options().workers)) {
      turn_away(peer, {hello.kind, hello.rank}, "that rank was used; join as a late worker");
    } else if (admit(peer, hello, is_shard ? shards_ : workers_)) {
      if (is_shard) shard_addresses_[hello.rank] = hello.address;
      if (hello.rank % hello.threads != 0) return;
      processes_.add({hello.kind, hello.rank / hello.threads, hello.host, hello.pid, address});
    }
  }

  void on_message(Peer& peer, Control message) override {
    if (const auto* hello = std::get_if<Hello>(&message)) return on_hello(peer, *hello);
    const Rank rank{peer.rank()};
    auto* arrival = std::get_if<Arrival>(&message);
    if (peer.kind() == RoleKind::client && std::holds_alternative<Stop>(message)) {
      ask_to_stop();
    } else if (peer.kind() == RoleKind::client) {
      if (!std::holds_alternative<RendezvousEntry>(message)) throw out_of_turn();
      rendezvous_.on_entry(peer, std::get<RendezvousEntry>(std::move(message)));
    } else if (peer.kind() == RoleKind::worker && latecomers_.contains(rank) && arrival != nullptr) {
      latecomers_[rank].arrival = std::move(*arrival);
      attend_to_latecomers();
    } else if (!agenda_ || (peer.kind() == RoleKind::worker && !agenda_->is_member(rank))) {
      if (!std::holds_alternative<ProgressReport>(message)) throw out_of_turn();
    } else if (peer.kind() == RoleKind::worker) {
      on_member_message(peer, std::move(message));
    } else if (const auto* seen = std::get_if<ViewSeen>(&message)) {
      seen_[rank.value] = seen->epoch;
    } else if (const auto* eviction = std::get_if<Eviction>(&message)) {
      link_reports_.add(rank.value, *eviction);
    } else {
      throw out_of_turn();
    }
  }

  void on_member_message(Peer& peer, Control message) {
    const Rank rank{peer.rank()};
    const View& view = agenda_->view();
    const bool may_arrive = published_ == view.epoch && !arrivals_.contains(rank);
    if (const auto* report = std::get_if<ProgressReport>(&message)) {
      if (const auto stall = processes_.on_progress(rank, *report)) on_stall(peer, *stall, report->clock);
    } else if (const auto* eviction = std::get_if<Eviction>(&message)) {
      if (agenda_->ring_stands_since(eviction->epoch)) evict(eviction->rank, eviction->cause);
    } else if (auto* arrival = std::get_if<Arrival>(&message); arrival != nullptr && may_arrive) {
      if (arrival->epoch != view.epoch || arrival->clocks.size() != view.clocks.size()) throw out_of_turn();
      if (view.task == Task::resume && arrival->mends && agenda_->break_ring()) tell_members(RingLost{});
      arrivals_[rank] = std::move(*arrival);
      if (arrivals_.size() == members().size()) just_left_ = 0;
    } else if (std::holds_alternative<Leave>(message) && may_arrive) {
      peer.expect_end();
      agenda_->remove(rank, false);
      tell_members(Departure{});
      processes_.on_leave(rank);
      ++just_left_;
      since_leave_ = {};
    } else {
      throw out_of_turn();
    }
  }

  void on_stall(const Peer& peer, const ProcessList::Stall& stall, Clock clock) {
    const auto text = fmt::format("{} is alive, but has made no progress at clock {} for {:.0f} s", peer.name(),
                                  clock.value, stall.seconds);
    if (stall.is_fatal) return evict(Rank{peer.rank()}, text + ", which is past the wait timeout");
    log(Severity::warning, fmt::format("{}; it will be evicted at {:g} s", text, seconds(options().timeouts.wait)));
  }

  [[nodiscard]] bool is_outsider(const Peer& peer) const override {
    return peer.kind() == RoleKind::client ||
           (peer.kind() == RoleKind::worker && latecomers_.contains(Rank{peer.rank()}));
  }

  void on_peer_lost(Peer& peer, const Error& error) override {
    const Rank rank{peer.rank()};
    if (is_outsider(peer)) {
      rendezvous_.on_lost(peer);
      if (peer.kind() == RoleKind::worker && latecomers_.erase(rank) > 0) workers_[rank.value] = nullptr;
      peer.dismiss();
    } else if (peer.kind() == RoleKind::worker && agenda_) {
      evict(rank, error.what());
    } else if (agenda_ &&
               std::ranges::any_of(agenda_->tables(), [](const auto& table) { return table.rows.has_value(); })) {
      abort(running_error("{}; no other process has its rows, so resume from a checkpoint", error.what()));
    } else if (agenda_ && !agenda_->tables().empty() && hooks_.replace_shard) {
      vacate(peer, error);
    } else {
      Role::on_peer_lost(peer, error);
    }
  }

  void on_tick(Duration elapsed) override {
    if (const auto report = link_reports_.on_tick(elapsed)) judge(*report);
    since_leave_ += elapsed;
    if (since_leave_ > 2 * options().timeouts.silence) just_left_ = 0;
    cut_waited_ = arrivals_.empty() ? Duration() : cut_waited_ + elapsed;
    if (cut_waited_ <= options().timeouts.wait + cut_leeway) return;
    for (const Rank rank : std::vector(members())) {
      if (arrivals_.contains(rank)) continue;
      evict(rank, fmt::format("{} kept the others waiting at a cut for {:g} s, which is the wait timeout",
                              workers_[rank.value]->name(), seconds(options().timeouts.wait)));
    }
  }

  CoordinatorHooks hooks_;
  ProcessList processes_;
  LinkReports link_reports_;
  RendezvousServer rendezvous_;
  std::unique_ptr<Agenda> agenda_;  // Null until the job starts.

  std::vector<Peer*> workers_;  // By rank, which is never used twice.
  std::vector<Peer*> shards_;
  std::vector<std::string> shard_addresses_;
  std::set<std::uint32_t> lost_shards_;  // Shards that are lost, and whose replacements no view has yet.
  std::vector<Epoch> seen_;
  Epoch published_;
  Agenda::Arrivals arrivals_;
  std::map<Rank, Latecomer> latecomers_;
  std::size_t just_left_ = 0;  // Since the workers last met, and not long ago.
  Duration since_leave_{};
  Duration cut_waited_{};
  bool stop_asked_ = false;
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
