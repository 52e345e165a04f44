// JobState under seeded events, with model workers and shards that only answer its messages. There is no I/O.

#include "runtime/control/job_state.hpp"

#include <deque>
#include <random>

#include <gtest/gtest.h>

#include "runtime/wire/archive.hpp"

namespace paceline::test {
namespace {

class ModelJob {
 public:
  explicit ModelJob(std::uint64_t seed) : random_(seed), ranks_(2 + draw(4)) {
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) workers_[rank].is_awaiting = true;
    event::Start start{.shards = {{0, {.process = "a"}}, {1, {.process = "b"}}, {2, {.process = "c"}}}};
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) start.workers[rank] = {};
    give(start);
  }

  void run(std::map<std::string, int>& seen) {
    for (int step = 0; step < 400 && !has_ended(); ++step) draw(12) == 0 && !workers_.empty() ? strike() : act(true);
    // Without further faults and calls for a cut, every barrier ends.
    for (int step = 0; step < 3000 && !has_ended(); ++step) act(false);
    for (const Task task : tasks_seen_) ++seen[fmt::format("task {}", static_cast<int>(task))];
    if (const auto* ended = std::get_if<JobState::Ended>(&job_.operation)) {
      ++seen[ended->failure ? "failed" : "left"];
      EXPECT_TRUE(ended->failure
                      ? (ended->failure->cause.ends_with("run the job again") || ended->failure->is_resumable)
                      : job_.view.members.empty());
      return;
    }
    EXPECT_TRUE(std::holds_alternative<JobState::Training>(job_.operation));
    EXPECT_TRUE(job_.is_published && job_.arrivals.empty() && job_.reduction.calls.empty());
    EXPECT_FALSE(job_.is_repartition_due);
    ++seen["trains"];
  }

 private:
  struct ModelWorker {
    std::deque<Control> inbox;
    View view;
    bool is_awaiting = false;
    bool is_late = false;
    bool is_asking = false;
    bool loads = false;
  };

  std::uint32_t draw(std::size_t choices) { return static_cast<std::uint32_t>(random_() % choices); }
  [[nodiscard]] bool has_ended() const { return std::holds_alternative<JobState::Ended>(job_.operation); }
  auto any_worker() { return std::next(workers_.begin(), draw(workers_.size())); }

  // A copy that went through the archive must do just the same, as a standby's will.
  void give(const JobEvent& event, bool is_out_of_turn = false) {
    const auto before = wire::bytes_of(job_);
    const auto copied = parts_of(job_);
    Transition result = next(std::move(job_), event);
    ASSERT_TRUE(wire::bytes_of(next(wire::value_in<JobState>(before), event)) == wire::bytes_of(result));
    job_ = std::move(result.state);
    ASSERT_EQ(result.is_refused, is_out_of_turn);
    ASSERT_TRUE(result.is_changed || parts_of(job_) == copied) << "a change that the next coordinator would lack";
    std::erase_if(unseen_, [this](const auto& entry) { return !job_.shards.contains(entry.first); });
    EXPECT_TRUE(!is_out_of_turn || (wire::bytes_of(job_) == before && result.messages.empty()));
    for (const Rank rank : result.turned_away) workers_.erase(rank.value);
    for (const auto& [kind, to, message] : result.messages) {
      const auto* view = std::get_if<View>(&message);
      for (const Rank rank : to) {
        if (kind == RoleKind::shard && view != nullptr && !std::holds_alternative<event::LateShard>(event))
          unseen_[rank.value] = view->epoch;
        if (kind == RoleKind::worker && workers_.contains(rank.value)) workers_[rank.value].inbox.push_back(message);
      }
      if (kind == RoleKind::worker && view != nullptr && view->epoch != last_.epoch) check(*view);
    }
  }

  void check(const View& view) {
    EXPECT_EQ(view.epoch, last_.epoch + 1);
    EXPECT_TRUE(unseen_.empty()) << "the workers have a view that a shard has not seen";
    for (const Rank rank : view.members) EXPECT_TRUE(workers_.contains(rank.value)) << "one who is gone is a member";
    EXPECT_EQ(view.loader.has_value(), view.task == Task::restore || view.task == Task::load);
    if (last_.task == Task::resume && !view.repairs) {
      reduced_.reset();
      if (view.task != Task::resume) owed_.insert(Task::read);
    }
    if (view.task == Task::close) owed_.insert({Task::open, Task::restore});
    // A restore or a load counts only if its loader saw it through.
    if (last_.loader && !std::ranges::binary_search(view.members, *last_.loader) && view.task > last_.task) {
      EXPECT_TRUE(arrived_last_.contains(*last_.loader));
    }
    EXPECT_TRUE(owed_.empty() || view.task <= *owed_.begin()) << "a task was skipped";
    owed_.erase(view.task);
    EXPECT_FALSE(view.task > Task::restore && (view.old_partitions || view.replanned));
    tasks_seen_.insert(view.task);
    arrived_last_.clear();
    last_ = view;
  }

  void strike() {
    const auto kind = draw(5);
    if (const auto shard = draw(job_.next_shard); kind == 0) {
      const auto what = draw(3);
      if (what == 0) unseen_.erase(shard), give(ShardLost{shard});
      if (what == 1) give(event::LateShard{{.process = std::to_string(job_.next_shard)}});
      if (what == 2 && job_.shards.contains(shard)) give(event::Message{RoleKind::shard, shard, Leave()});
    } else if (kind == 1) {
      workers_[ranks_].is_late = true;
      give(event::LateWorker{Rank{ranks_++}});
    } else if (kind == 2 && workers_.size() > 1) {
      give(Eviction{Rank{workers_.extract(any_worker()).key()}});
    } else if (kind == 3) {
      give(event::Message{RoleKind::worker, ranks_, Leave()}, true);
    } else if (const auto rank = any_worker()->first; job_.is_member(Rank{rank})) {
      give(event::Message{RoleKind::worker, rank, Arrival{.epoch = job_.view.epoch + 1}}, true);
    }
  }

  void act(bool may_begin) {
    if (!unseen_.empty() && draw(2) == 0) {
      const auto node = unseen_.extract(unseen_.begin());
      return give(event::Message{RoleKind::shard, node.key(), ViewSeen{node.mapped()}});
    }
    for (const auto& [partition, copies] : job_.placement.partitions) {
      if (!copies.backup || copies.is_whole || draw(2) == 0) continue;
      return give(event::Message{RoleKind::shard, copies.primary, BackupNews{partition, copies.backup_since}});
    }
    if (workers_.empty()) return;
    auto& [rank, worker] = *any_worker();
    if (!worker.inbox.empty()) return take_message(rank, worker);
    if (worker.is_awaiting || worker.is_late || worker.is_asking) return;
    const auto choice = may_begin ? draw(40) : 40;
    if (choice == 0)
      return give(event::Message{RoleKind::worker, workers_.extract(rank).key(), Leave{.insists = true}});
    if (choice < 8) {
      worker.is_asking = true;
      return give(event::Message{RoleKind::worker, rank, Call{.epoch = worker.view.epoch, .request = Reduce()}});
    }
    if (!may_begin && job_.arrivals.empty() && !job_.is_repartition_due) return;
    arrive_at_cut(rank, worker, choice);
  }

  void arrive_at_cut(std::uint32_t rank, ModelWorker& worker, std::uint32_t choice) {
    Arrival arrival{.state = "s", .repairs = job_.ring == JobState::Ring::lost && draw(2) == 0 && !job_.tables.empty()};
    const Plan plan{Add(), draw(2) == 0 ? allreduce() : bsp()};
    if (job_.tables.empty()) arrival.new_table = TableSpec{"t", {}, {Add(), ranks_ % 2 == 0 ? allreduce() : bsp()}};
    if (job_.tables.empty() && !job_.arrivals.empty()) arrival.new_table = job_.arrivals.begin()->second.new_table;
    if (!job_.tables.empty() && choice < 14) arrival.replan = Replan{0, plan};
    worker.loads = choice > 36 && choice < 40;
    arrive(rank, worker, arrival);
  }

  void take_message(std::uint32_t rank, ModelWorker& worker) {
    const Control message = worker.inbox.front();
    worker.inbox.pop_front();
    if (const auto* view = std::get_if<View>(&message)) {
      EXPECT_TRUE(std::exchange(worker.is_awaiting, false));
      worker.view = *view;
      worker.is_late = false;
      if (view->task != Task::resume) arrive(rank, worker, {.retries = draw(20) == 0, .copy = CopyStatus()});
    } else if (const auto* welcome = std::get_if<Welcome>(&message)) {
      worker.view.clocks.resize(welcome->tables.size());
      arrive(rank, worker, {});
    } else if (const auto* reply = std::get_if<Reply>(&message); reply != nullptr && reply->is_final) {
      EXPECT_EQ(reply->texts.at(0), reduced_.value_or(reply->texts[0])) << "two results of one reduction";
      reduced_ = reply->texts[0];
      worker.is_asking = false;
    } else if (reply != nullptr && draw(3) == 0) {  // Its function has failed, and it goes on.
      worker.is_asking = false;
      arrive_at_cut(rank, worker, 40);
    } else if (reply != nullptr) {
      give(event::Message{RoleKind::worker, rank,
                          Call{.epoch = worker.view.epoch, .request = Reduce{std::to_string(rank)}}});
    }
  }

  void arrive(std::uint32_t rank, ModelWorker& worker, Arrival arrival) {
    arrival.epoch = worker.view.epoch;
    arrival.clocks = worker.view.clocks;
    arrival.loads = worker.loads;
    worker.is_awaiting = true;
    arrived_last_.insert(Rank{rank});
    give(event::Message{RoleKind::worker, rank, arrival});
  }

  std::mt19937_64 random_;
  std::uint32_t ranks_;
  JobState job_;
  std::map<std::uint32_t, ModelWorker> workers_;
  std::map<std::uint32_t, Epoch> unseen_;  // By shard.
  View last_;
  std::set<Task> owed_;
  std::set<Task> tasks_seen_;
  std::set<Rank> arrived_last_;
  std::optional<std::string> reduced_;
};

TEST(JobState, KeepsItsOrderAndEndsEveryBarrierUnderAnyEvents) {
  std::map<std::string, int> seen;
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 100 : 500) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    ModelJob(seed).run(seen);
  }
  EXPECT_EQ(seen.size(), 9U) << "some task or ending never came about: " << testing::PrintToString(seen);
}

TEST(JobState, SurvivorsOfARingThatAreOutOfStepOnShardsCanResume) {
  JobState job{.operation = JobState::Training()};
  job.tables = {{.name = "t", .plan = {.consistency = bsp()}}};
  job.view.clocks.resize(1);
  try {
    advance_barrier(job, {{Rank{0}, {.clocks = {Clock{3}}, .repairs = true}}, {Rank{1}, {.clocks = {Clock{4}}}}},
                    false);
    FAIL() << "it went on";
  } catch (const Error& error) {
    EXPECT_EQ(error.outcome(), Error::Outcome::resumable) << error.what();
  }
}

}  // namespace
}  // namespace paceline::test
