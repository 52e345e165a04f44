#include "runtime/consistency/cluster_model.hpp"

#include <algorithm>
#include <queue>

#include "base/errors.hpp"
#include "runtime/consistency/gossip_graph.hpp"
#include "runtime/consistency/plan.hpp"

namespace paceline {
namespace {

// Every shard gets the same share of each push, so they are one queue each way, and one scheduler speaks for all.
class Run {
 public:
  Run(const ClusterModel& cluster, const Consistency& consistency, std::unique_ptr<Policy> policy)
      : cluster_(cluster),
        consistency_(consistency),
        scheduler_(consistency, cluster.workers, std::move(policy)),
        workers_(cluster.workers),
        link_seconds_(cluster.model_bytes / cluster.bytes_per_second),
        shares_(wire_shares(consistency.compression)) {}

  Forecast run() {
    std::vector<Rank> members(workers_.size());
    for (std::uint32_t rank = 0; rank < members.size(); ++rank) members[rank] = Rank{rank};
    scheduler_.restart(members, {});
    for (const Rank rank : members) begin_step(rank, 0);
    while (result_.pushes < cluster_.clocks * cluster_.workers) {
      check(!events_.empty(), "no scheduler holds every worker");
      const Event event = events_.top();
      events_.pop();
      now_ = event.at;
      Worker& worker = workers_[event.worker.value];
      if (event.attempt != worker.attempt) continue;
      std::exchange(worker.computes, false) ? send(event.worker) : receive(event.worker);
    }
    result_.seconds = std::max(now_, last_answer_);
    return result_;
  }

 private:
  struct Worker {
    bool computes = false;
    std::uint64_t attempt = 0;
    Version read = 0;
    double began = 0;
    double computed = 0;
  };
  struct Event {
    double at = 0;
    Rank worker;
    std::uint64_t attempt = 0;

    bool operator>(const Event& other) const { return std::tie(at, worker) > std::tie(other.at, other.worker); }
  };

  void begin_step(Rank rank, double at) {
    Worker& worker = workers_[rank.value];
    worker = {.computes = true, .attempt = worker.attempt + 1, .read = scheduler_.version(), .began = at};
    events_.push({at + cluster_.step_seconds(rank, scheduler_.clock(rank)), rank, worker.attempt});
  }

  // Returns when a `share` of the model that may start at `start` has passed both a worker's link and the shards'.
  double pass(double& shards_free_at, double start, double share) const {
    shards_free_at = std::max(shards_free_at, start) + share * link_seconds_ / cluster_.shards;
    return std::max(shards_free_at, start + share * link_seconds_);
  }

  void send(Rank rank) {
    Worker& worker = workers_[rank.value];
    worker.computed = now_;
    const double arrival =
        consistency_.on_ring ? now_ : pass(inbound_free_at_, now_, shares_.push) + cluster_.latency_seconds;
    events_.push({arrival, rank, worker.attempt});
  }

  void receive(Rank rank) {
    const auto version = scheduler_.version();
    push_began_ = workers_[rank.value].computed + cluster_.latency_seconds;
    scheduler_.on_push(rank, workers_[rank.value].read, now_);
    settle();
    if (!cluster_.cancels_late || version == scheduler_.version()) return;
    for (std::uint32_t other = 0; consistency_.quorum && consistency_.quorum->drops_late && other < workers_.size();
         ++other) {
      const Worker& worker = workers_[other];
      if (worker.computes && worker.read != scheduler_.version()) answer(Rank{other});
    }
  }

  // A read can free a push, and a push reads.
  void settle() {
    for (bool moved = true; std::exchange(moved, false);) {
      while (const auto ruling = scheduler_.take_ruling()) {
        result_.pushes += ruling->pushes.size();
        result_.dropped += ruling->action == Ruling::Action::drop ? 1 : 0;
        result_.updates += ruling->action == Ruling::Action::apply ? 1 : 0;
        held_.insert(held_.end(), ruling->pushes.begin(), ruling->pushes.end());
      }
      const auto known = std::exchange(turn_, scheduler_.turn()) == scheduler_.turn() ? judged_ : 0;
      const auto answered = [&](Rank rank) {
        if (scheduler_.judge_read(rank) == Verdict::hold) return false;
        answer(rank);
        return moved = true;
      };
      held_.erase(std::remove_if(held_.begin() + known, held_.end(), answered), held_.end());
      judged_ = std::ssize(held_);
    }
  }

  // The answer to a chunk overlaps the push of the next, so answers start with the push that frees them.
  void answer(Rank rank) {
    const double others = cluster_.workers - 1.0;
    const double back =
        consistency_.on_ring
            ? now_ + 2 * others * (link_seconds_ / cluster_.workers + cluster_.latency_seconds)
            : std::max(now_, pass(outbound_free_at_, push_began_, shares_.pull)) + cluster_.latency_seconds;
    const Worker& worker = workers_[rank.value];
    const double computed = worker.computes ? std::max(now_, worker.began) : worker.computed;
    result_.compute_seconds += computed - worker.began;
    result_.wait_seconds += std::max(0.0, back - computed);
    const auto staleness = scheduler_.on_read(rank);
    ++result_.reads;
    result_.staleness_sum += staleness;
    result_.staleness_max = std::max(result_.staleness_max, staleness);
    last_answer_ = std::max(last_answer_, back);
    begin_step(rank, back);
  }

  const ClusterModel& cluster_;
  const Consistency& consistency_;
  Scheduler scheduler_;
  std::vector<Worker> workers_;
  double link_seconds_;
  WireShares shares_;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> events_;
  std::vector<Rank> held_;
  std::ptrdiff_t judged_ = 0;  // So many of those were held in this turn.
  std::uint64_t turn_ = 0;
  double now_ = 0;
  double push_began_ = 0;
  double inbound_free_at_ = 0;
  double outbound_free_at_ = 0;
  double last_answer_ = 0;
  Forecast result_;
};

// A round starts when the last worker has pushed, and each takes its result a clock later.
Forecast forecast_streaming(const ClusterModel& cluster, const Consistency& consistency) {
  const auto [push, pull] = wire_shares(consistency.compression);
  const double flows = std::max(1.0, static_cast<double>(cluster.workers) / cluster.shards);
  const double round_seconds =
      std::max(push, pull) * flows * cluster.model_bytes / consistency.fragments / cluster.bytes_per_second +
      2 * cluster.latency_seconds;
  Forecast result{.pushes = cluster.clocks * cluster.workers, .updates = cluster.clocks};
  std::vector<double> times(cluster.workers);
  for (std::uint64_t clock = 0; clock < cluster.clocks; ++clock) {
    const double answered = std::ranges::max(times) + round_seconds;
    for (std::uint32_t rank = 0; rank < cluster.workers; ++rank) {
      const double step = cluster.step_seconds(Rank{rank}, Clock{clock});
      result.compute_seconds += step;
      result.wait_seconds += std::max(0.0, answered - times[rank] - step);
      times[rank] = std::max(times[rank] + step, answered);
    }
  }
  result.seconds = std::ranges::max(times);
  return result;
}

// A peer answers at once, so each worker waits only for its own exchanges. It starts one in every other step, and
// answers as many, which share its link.
Forecast forecast_gossip(const ClusterModel& cluster, const Consistency& consistency) {
  const double exchange_seconds = 2 * (cluster.model_bytes / cluster.bytes_per_second + cluster.latency_seconds);
  struct Worker {
    Clock clock;
    std::uint64_t turn = 0;
    std::uint64_t age = 0;
    double answered = 0;
  };
  std::vector<Worker> workers(cluster.workers);
  using Start = std::pair<double, std::uint32_t>;
  std::priority_queue<Start, std::vector<Start>, std::greater<>> starts;
  for (std::uint32_t rank = 0; rank < cluster.workers; ++rank) starts.emplace(0, rank);
  Forecast result;
  for (; result.pushes < cluster.clocks * cluster.workers; result.reads = result.updates = ++result.pushes) {
    const auto [began, rank] = starts.top();
    starts.pop();
    Worker& worker = workers[rank];
    const double computed = began + cluster.step_seconds(Rank{rank}, std::exchange(worker.clock, worker.clock + 1));
    const bool starts_one = GossipGraph(cluster.workers, rank).partner(worker.turn).has_value();
    ++worker.age;
    if (!starts_one || worker.answered <= computed) ++worker.turn;
    if (starts_one && worker.answered <= computed) worker = {worker.clock, worker.turn, 0, computed + exchange_seconds};
    const bool waits = consistency.staleness && worker.age >= *consistency.staleness;
    const double ended = waits ? std::max(computed, worker.answered) : computed;
    const auto staleness = worker.answered > ended ? worker.age : 0;
    result.compute_seconds += computed - began;
    result.wait_seconds += ended - computed;
    result.staleness_sum += staleness;
    result.staleness_max = std::max(result.staleness_max, staleness);
    result.seconds = std::max(result.seconds, ended);
    starts.emplace(ended, rank);
  }
  return result;
}

}  // namespace

Forecast& Forecast::operator+=(const Forecast& next) {
  seconds += next.seconds;
  pushes += next.pushes;
  dropped += next.dropped;
  updates += next.updates;
  compute_seconds += next.compute_seconds;
  wait_seconds += next.wait_seconds;
  reads += next.reads;
  staleness_sum += next.staleness_sum;
  staleness_max = std::max(staleness_max, next.staleness_max);
  return *this;
}

Forecast forecast(const ClusterModel& cluster, const Consistency& consistency, std::unique_ptr<Policy> policy) {
  if (cluster.streams) return forecast_streaming(cluster, consistency);
  if (gossips(consistency)) return forecast_gossip(cluster, consistency);
  return Run(cluster, consistency, std::move(policy)).run();
}

}  // namespace paceline
