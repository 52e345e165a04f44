// Delays, stalls, deaths, cut links and joins, at seeded moments, with a checker for each guarantee that a simulation
// can show. PACELINE_SEEDS="FIRST COUNT" picks the seeds.

#include <limits>

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/seeds.hpp"

namespace paceline::test {
namespace {

// The update of worker w at clock c adds 1 to element [w][c] of both halves of every tensor. A tensor is one chunk on
// a shard.
constexpr std::size_t clocks = 64;
constexpr std::size_t half = 8 * clocks;
constexpr std::uint64_t last_clock = 24;
constexpr std::size_t tensors = 4;

class Chaos {
 public:
  struct Totals {
    std::size_t evictions = 0;
    std::size_t joins = 0;
    std::size_t incomplete_steps = 0;
  };

  Chaos(std::uint64_t seed, Totals& totals)
      : world_(seed),
        totals_(totals),
        consistency_(
            mode_preset(whole_update_modes()[seed % whole_update_modes().size()], {draw(4), 1 + draw(3), 1 + draw(3)})),
        options_(job_of(2 + draw(4), 1 + draw(2), draw(3))),
        has_optimizer_(!consistency_.on_ring && draw(2) == 0) {
    options_.timeouts.wait = 30s;
    if (consistency_.on_ring && draw(3) == 0) options_.chunk_bytes = 65536;  // The butterfly.
  }

  void run() {
    for (auto late = draw(3); late > 0; --late) {
      Options options = options_;
      options.rank = Options::next_rank;
      world_.add_guest(options, fmt::format("late {}", late), 300ms + world_.random_duration(500ms));
    }
    world_.add_guest({.job = "another"}, "stranger", 300ms + world_.random_duration(100ms));
    auto errors = world_.run(options_, [this](Worker& worker) { return work(worker); });

    check_nobody_else_failed(errors);
    for (const Read& read : reads_) {
      check_whole_chunks_once(read);
      check_bound(read);
    }
    if (consistency_.in_rounds) check_rounds_are_alike();
  }

 private:
  struct Read {
    std::uint32_t reader = 0;
    std::uint64_t clock = 0;
    std::uint64_t samples = 0;
    bool at_cut = false;
    Weights weights;
  };

  std::uint32_t draw(std::uint32_t choices) { return static_cast<std::uint32_t>(world_.random() % choices); }

  // One fewer than would end the job. Half come close together, so that one falls into the repair of another.
  void plan_faults() {
    auto when = world_.random_duration(draw(4) == 0 ? 30ms : 500ms);
    for (auto faults = draw(options_.workers); faults > 0; --faults, ++faults_) {
      const auto rank = draw(options_.workers);
      world_.schedule("", when, [this, rank] { strike(rank); });
      when += world_.random_duration(draw(2) == 0 ? 30ms : 300ms);
    }
    if (draw(4) == 0) world_.schedule("", when, [this] { world_.kill("late 1"); });
    if (draw(4) == 0) world_.schedule("", when, [this] { world_.freeze("shard 0", 1s); });
  }

  void strike(std::uint32_t rank) {
    const auto victim = fmt::format("worker {}", rank);
    const std::array<std::string, 3> others{"shard 0", "the coordinator",
                                            fmt::format("worker {}", (rank + 1) % options_.workers)};
    const auto kind = draw(8);
    if (kind < 4) world_.kill(victim);
    if (kind == 4) world_.freeze(victim, world_.random_duration(14s));
    if (kind == 5) world_.freeze(victim, 1min);
    if (kind == 6) {
      const auto& other = others.at(draw(3));
      world_.cut(victim, other);
      if (other == "shard 0") cut_from_shard_.insert(rank);
    }
    if (kind == 7) stuck_.insert(rank);
  }

  awaitable<void> work(Worker& worker) {
    const auto rank = worker.rank();
    if (!std::exchange(started_, true)) plan_faults();
    std::vector<TensorSpec> specs;
    for (const char* name : {"a", "b", "c", "d"}) specs.push_back({name, {2 * half}});
    const Table table = co_await worker.dense("stamps", specs, Add{}, consistency_);
    std::optional<Table> toy;
    if (has_optimizer_) toy = co_await worker.dense("toy", toy_tensors, Sgd{.momentum = 0.9F}, asp());
    if (rank >= options_.workers) check_joiner(table);

    const auto pace = world_.random_duration(30ms);
    while (table.clock() < last_clock) {
      if (draw(24) == 0) worker.call_cut();
      const bool cut_due = co_await step(table, rank, pace);
      lost_ = std::max(lost_, worker.lost());
      if (toy) co_await train_toy(*toy, rank, 1);
      if (!cut_due) continue;
      co_await cut(worker, table);
    }
    co_await cut(worker, table);
    finishers_.insert(rank);
    lost_ = std::max(lost_, worker.lost());
  }

  awaitable<void> cut(Worker& worker, Table table) {
    const bool copies = draw(2) == 0;
    if (copies) {
      const Snapshot snapshot = co_await worker.snapshot();
      EXPECT_TRUE(std::ranges::equal(snapshot.tables.at("stamps").tensors.at("b").weights, table.weights(1)));
    }
    if (!copies) co_await worker.cut();
    note_read(table, worker.rank(), true);
  }

  awaitable<bool> step(Table table, std::uint32_t rank, Duration pace) {
    const auto clock = table.clock();
    const bool poisons = draw(30) == 0;
    const Weights before = weights_in(table);
    Step step = table.begin(1);
    for (std::size_t tensor = tensors; tensor-- > 0;) {
      const Duration delay = stuck_.erase(rank) > 0 ? Duration(2min) : world_.random_duration(pace / tensors);
      co_await world_.sleep(delay);
      EXPECT_TRUE(std::ranges::equal(table.weights(tensor), before[tensor])) << "weights changed under the pass";
      const auto gradient = table.gradient(tensor);
      std::ranges::fill(gradient, poisons ? std::numeric_limits<float>::quiet_NaN() : 0.0F);
      if (!poisons) gradient[rank * clocks + clock] = gradient[half + rank * clocks + clock] = 1;
      step.ready(tensor);
    }
    pushes_[{rank, clock}] = !poisons;
    const StepResult result = co_await step.finish();
    totals_.incomplete_steps += result.incomplete ? 1 : 0;
    highest_clock_ = std::max(highest_clock_, table.clock());
    note_read(table, rank, false);
    co_return result.cut_due;
  }

  static Weights weights_in(const Table& table) {
    Weights weights;
    for (std::size_t at = 0; at < tensors; ++at)
      weights.emplace_back(table.weights(at).begin(), table.weights(at).end());
    return weights;
  }

  void note_read(const Table& table, std::uint32_t rank, bool at_cut) {
    reads_.push_back({rank, table.clock(), table.samples(), at_cut, weights_in(table)});
  }

  // Others may have resumed a moment before it, and those who were lost may have been further.
  void check_joiner(const Table& table) {
    ++totals_.joins;
    EXPECT_LE(table.clock(), highest_clock_);
  }

  // Nothing hangs (the simulation sees to that), no stranger gets in, and a fault costs at most one worker.
  void check_nobody_else_failed(std::map<std::string, std::string>& errors) {
    EXPECT_THAT(errors["stranger"], testing::AnyOf(HasSubstr("another job"), HasSubstr("the coordinator")));
    std::erase_if(errors,
                  [](const auto& entry) { return entry.first == "stranger" || entry.first.starts_with("late"); });
    // Once the others have finished and left, the loss of the last one does fail the job.
    if (!finishers_.empty()) {
      std::erase_if(errors, [](const auto& entry) {
        return !entry.first.starts_with("worker") && entry.second.ends_with("leaves 0 of the 1 needed");
      });
    }
    // So does a shard that most workers cannot reach.
    const auto cut = cut_from_shard_.size();
    for (auto all = cut; cut > 1 && all < 2 * cut && errors.contains("the coordinator"); ++all) {
      const auto verdict = fmt::format("lost shard 0 (shard 0:1): it is cut off from {} of the {} workers", cut, all);
      if (errors["the coordinator"].starts_with(verdict)) return;
    }
    EXPECT_LE(errors.size(), faults_) << testing::PrintToString(errors);
    if (!cut_from_shard_.empty() && errors["shard 0"].starts_with("evicted: lost shard 0")) errors.erase("shard 0");
    std::erase_if(errors, [](const auto& entry) { return entry.second.empty(); });
    EXPECT_THAT(errors, testing::Each(testing::Key(testing::StartsWith("worker"))));
    totals_.evictions += lost_;
  }

  // That no bad number is stored follows, since NaN is neither 0 nor 1.
  void check_whole_chunks_once(const Read& read) const {
    for (const auto& values : read.weights) {
      for (std::size_t at = 0; at < half; ++at) {
        const auto push = pushes_.find({at / clocks, at % clocks});
        const bool was_pushed = push != pushes_.end() && push->second;
        ASSERT_TRUE(values[at] == 0 || (values[at] == 1 && was_pushed)) << values[at] << " at " << at;
        ASSERT_TRUE(values[half + at] == values[at]);
      }
    }
  }

  // A lost worker's last push may be missing, and a broken ring may drop anyone's. A quorum may keep even the reader's
  // own until a cut.
  void check_bound(const Read& read) const {
    const std::uint64_t bound = consistency_.staleness.value_or(clocks) + consistency_.stretch;
    const bool may_drop = consistency_.quorum && consistency_.quorum->drops_late;
    std::uint64_t sure_samples = 0;
    for (const auto& [push, is_finite] : pushes_) {
      const auto [writer, stamp] = push;
      const bool is_own = writer == read.reader;
      const bool is_last =
          pushes_.upper_bound(push) == pushes_.end() || pushes_.upper_bound(push)->first.first != writer;
      const bool is_sure = (finishers_.contains(writer) || !is_last) && !(consistency_.on_ring && lost_ > 0);
      const bool must = is_sure && stamp + ((is_own && !consistency_.quorum) || read.at_cut ? 0 : bound) < read.clock;
      // At a cut, a lost worker's updates may lie beyond the clock of all that are left.
      const bool may = stamp < read.clock + (is_own ? 0 : bound) || (!is_own && !finishers_.contains(writer));
      sure_samples += must ? 1 : 0;
      for (const auto& values : read.weights) {
        const bool held = values[writer * clocks + stamp] == 1;
        ASSERT_TRUE(held ? may : !(must && is_finite && !may_drop))
            << "worker " << read.reader << " at clock " << read.clock << (held ? " holds " : " lacks ") << writer << "@"
            << stamp;
      }
    }
    // The job's length counts the samples of all workers.
    EXPECT_GE(read.samples, sure_samples);
    EXPECT_LE(read.samples, pushes_.size());
  }

  // Of those who finished, since one who is about to be evicted may see a round that the others never do.
  void check_rounds_are_alike() const {
    std::map<std::uint64_t, const Read*> firsts;
    for (const Read& read : reads_) {
      if (!finishers_.contains(read.reader)) continue;
      const Read& first = *firsts.try_emplace(read.clock, &read).first->second;
      ASSERT_TRUE(read.weights == first.weights && read.samples == first.samples)
          << "workers " << first.reader << " and " << read.reader << " differ at clock " << read.clock;
    }
  }

  Simulation world_;
  Totals& totals_;
  Consistency consistency_;
  Options options_;
  bool has_optimizer_;
  bool started_ = false;
  std::size_t faults_ = 0;
  std::set<std::uint32_t> stuck_;
  std::set<std::uint32_t> cut_from_shard_;

  std::map<std::pair<std::uint32_t, std::uint64_t>, bool> pushes_;  // By writer and stamp: whether it was finite.
  std::vector<Read> reads_;
  std::set<std::uint32_t> finishers_;
  std::uint64_t highest_clock_ = 0;
  std::uint32_t lost_ = 0;
};

TEST(Chaos, EveryGuaranteeHolds) {
  Chaos::Totals totals;
  const auto count = for_each_seed(PACELINE_SANITIZED ? 90 : 900, [&](auto seed) { Chaos(seed, totals).run(); });
  fmt::print("{} seeds: {} evictions, {} joins, {} incomplete steps\n", count, totals.evictions, totals.joins,
             totals.incomplete_steps);
  if (count < 40 || HasFailure()) return;
  EXPECT_GT(totals.evictions, count / 4) << "the faults seldom struck, so little was tested";
  EXPECT_GT(totals.joins, count / 4);
  EXPECT_GT(totals.incomplete_steps, 0U);
}

}  // namespace
}  // namespace paceline::test
