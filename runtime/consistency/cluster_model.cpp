#include "runtime/consistency/cluster_model.hpp"

#include <algorithm>
#include <queue>

#include "base/errors.hpp"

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
        link_seconds_(cluster.model_bytes / cluster.bytes_per_second) {}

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

  // Returns when a model that may start at `start` has passed both a worker's link and the shards'.
  double pass(double& shards_free_at, double start) const {
    shards_free_at = std::max(shards_free_at, start) + link_seconds_ / cluster_.shards;
    return std::max(shards_free_at, start + link_seconds_);
  }

  void send(Rank rank) {
    Worker& worker = workers_[rank.value];
    worker.computed = now_;
    const double arrival = consistency_.on_ring ? now_ : pass(inbound_free_at_, now_) + cluster_.latency_seconds;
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
    const double back = consistency_.on_ring
                            ? now_ + 2 * others * (link_seconds_ / cluster_.workers + cluster_.latency_seconds)
                            : std::max(now_, pass(outbound_free_at_, push_began_)) + cluster_.latency_seconds;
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
  return Run(cluster, consistency, std::move(policy)).run();
}

}  // namespace paceline
