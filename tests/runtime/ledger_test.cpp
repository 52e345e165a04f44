// Any role is killed, frozen or cut off, or the network is split, also during a recovery, a save, a join and a switch.
// A ledger of what was acknowledged is held against every cut. PACELINE_SEEDS="FIRST COUNT" picks the seeds.
#include <numeric>

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "runtime/consistency/plan.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/seeds.hpp"

namespace paceline::test {
namespace {

// A worker's nth push adds 1 to entry [rank][n] of each dense tensor, and to that row of the sparse table.
class Ledger {
 public:
  Ledger(std::uint64_t seed, std::map<std::string, int>& totals)
      : world_(seed),
        totals_(totals),
        consistency_(preset(whole_update_modes()[seed % whole_update_modes().size()])),
        options_(job_of(2 + draw(3), 2 + draw(2), draw(3))),
        has_rows_(draw(2) == 0) {
    options_.timeouts = {.silence = silence, .wait = 30s};
    if (!consistency_.on_ring && !consistency_.quorum && draw(4) == 0) consistency_.compression = {Codec::bf16};
    world_.transport = draw(3) == 0 ? Transport::shm : Transport::tcp;
    world_.starts_spares = true;
    const bool is_colocated = draw(2) == 0;
    if (is_colocated) options_.shards = options_.workers;
    for (std::uint32_t rank = 0; rank < options_.shards; ++rank) {
      const auto shard = fmt::format("shard {}", rank);
      is_colocated ? world_.colocate(shard, fmt::format("worker {}", rank)) : hosts_.push_back(shard);
    }
    is_colocated&& draw(4) > 0 ? world_.colocate("the coordinator", "worker 0") : hosts_.push_back("the coordinator");
    for (std::uint32_t rank = 0; rank < options_.workers; ++rank) hosts_.push_back(fmt::format("worker {}", rank));
  }

  void run() {
    if (draw(3) == 0) {
      Options late = options_;
      late.rank = Options::next_rank;
      world_.add_guest(late, "late worker", 400ms + world_.random_duration(300ms));
    }
    const auto errors = world_.run(options_, [this](Worker& worker) { return work(worker); });
    ++totals_[finishers_ > 0 ? "finished" : "failed"];
    for (const auto& [role, error] : errors) {
      EXPECT_THAT(error, testing::Not(testing::ContainsRegex("has waited|in time|malformed|out of turn"))) << role;
      const auto host = world_.host_of(role);
      const bool is_spared =
          !struck_.contains(host) && !host.starts_with("late") && !role.starts_with("spare") && role != leaving_shard_;
      EXPECT_FALSE(must_finish_ && is_spared) << role << ": " << error;
    }
    EXPECT_TRUE(finishers_ > 0 || !must_finish_) << testing::PrintToString(errors);
    EXPECT_LE(sides_that_acknowledged_.size(), 1U);
  }

 private:
  static constexpr auto silence = 1s;
  static constexpr std::size_t most_pushes = 128;
  static constexpr std::size_t entries = 5 * most_pushes;
  static constexpr std::size_t tensors = 5;

  std::uint32_t draw(std::size_t choices) { return static_cast<std::uint32_t>(world_.random() % choices); }
  Consistency preset(std::string_view mode) { return mode_preset(mode, {draw(4), 1 + draw(3), 1 + draw(3)}); }

  // One blow must always be outlived, and so must another once the backups are whole. Those that come sooner may end
  // the job, but only loudly.
  void plan() {
    auto when = world_.random_duration(400ms);
    const auto soon = [&] { return std::max(when + world_.random_duration(100ms) - 80ms, Duration()); };
    if (draw(4) == 0) world_.schedule("", soon(), [this] { world_.add_shard(options_, "late shard"); });
    if (draw(4) == 0) {
      leaving_shard_ = fmt::format("shard {}", draw(options_.shards));
      world_.schedule("", soon(), [this] { world_.ask_to_leave(leaving_shard_); });
    }
    if (draw(3) == 0) world_.schedule("", soon(), [this] { switches_ = true; });
    if (draw(3) == 0) world_.schedule("", soon(), [this] { wants_cut_ = true; });
    for (auto blows = 1 + draw(3); blows > 0; --blows) {
      world_.schedule("", when, [this] { strike(); });
      const bool is_close = blows > 1 && draw(3) == 0;
      must_finish_ &= !is_close;
      when +=
          is_close ? world_.random_duration(draw(2) == 0 ? 30ms : 1500ms) : 4 * silence + world_.random_duration(400ms);
    }
    ends_at_ = world_.elapsed() + when - 2 * silence;
  }

  void strike() {
    std::vector<std::string> alive;
    std::ranges::copy_if(hosts_, std::back_inserter(alive),
                         [this](const auto& host) { return !struck_.contains(host); });
    if (alive.empty()) return;
    std::ranges::shuffle(alive, world_.random);
    const auto& victim = alive.front();
    const auto kind = draw(8);
    const auto is_worker = [](const std::string& host) { return host.starts_with("worker"); };
    // Silence tells nothing, so it takes a majority.
    must_finish_ &= std::ranges::count_if(alive, is_worker) > (is_worker(victim) ? 1 : 0) &&
                    alive.size() > (kind < 4 ? 1U : 2U) + (leaving_shard_.empty() ? 0 : 1);
    struck_.insert(victim);
    ++totals_[kind < 4 ? "kills" : kind < 6 ? "freezes" : kind == 6 ? "cut off" : "splits"];
    if (std::getenv("PACELINE_VERBOSE") != nullptr)
      fmt::print("{:9.4f} blow {} at {}\n", seconds(world_.elapsed()), kind, victim);
    if (kind < 4) return world_.kill(victim);
    if (kind < 6) {
      const Duration time = kind == 4 ? 1min : world_.random_duration(3 * silence);
      // Some links then end and others do not, and either end of one may be dropped.
      must_finish_ &= time < 800ms || time > 1200ms;
      return world_.freeze(victim, time);
    }
    const std::set<std::string> side(alive.begin(), alive.begin() + (kind == 6 ? 1 : std::ssize(alive) / 2));
    auto all = hosts_;
    all.insert(all.end(), {"late worker", "late shard"});
    for (const auto& one : side) {
      for (const auto& other : all) {
        if (!side.contains(other)) world_.cut(one, other);
      }
    }
    must_finish_ &= side.size() == 1;
    if (!split_) split_ = {side, world_.elapsed()};
  }

  awaitable<void> work(Worker& worker) {
    std::vector<TensorSpec> specs;
    for (const char* name : {"a", "b", "c", "d", "e"}) specs.push_back({name, {entries}});
    std::optional<SparseTable<float>> rows;
    if (has_rows_) rows = co_await worker.sparse("rows", {.width = 2}, Add{}, bounds_rows_ ? ssp(1) : asp());
    const Table table = co_await worker.dense("stamps", specs, Add{}, consistency_);
    if (!std::exchange(has_begun_, true)) plan();
    const auto pace = 20ms + world_.random_duration(40ms);
    std::size_t entry = worker.rank() * most_pushes;
    for (bool is_done = false; !is_done;) {
      // It idles between blows, so that a seed is quick.
      co_await world_.sleep(world_.random_duration(entry % most_pushes % 16 == 15 ? 1500ms : pace));
      if (std::exchange(wants_cut_, false) || switches_ || world_.elapsed() > ends_at_) worker.call_cut();
      const auto own = entry % most_pushes + 1 < most_pushes ? entry++ : entry;
      const bool is_cut_due = co_await push(worker, table, rows, own, own < entry);
      if (is_cut_due) is_done = co_await cut(worker, table, rows);
    }
    ++finishers_;
  }

  awaitable<bool> push(Worker& worker, Table table, std::optional<SparseTable<float>> rows, std::size_t entry,
                       bool adds) {
    const auto began = world_.elapsed();
    for (std::size_t tensor = 0; tensor < tensors; ++tensor) {
      std::ranges::fill(table.gradient(tensor), 0.0F);
      table.gradient(tensor)[entry] = adds ? 1 : 0;
    }
    if (adds) sent_.insert(entry);
    const StepResult result = co_await table.push_pull(1);
    if (adds && !result.incomplete && result.chunks_dropped == 0)
      acknowledged_.push_back(last_acknowledged_[worker.rank()] = entry);
    if (split_ && began > split_->second && !result.incomplete) note_side(worker.rank());
    for (std::size_t tensor = 0; tensor < tensors; ++tensor) check("a step's weights", table.weights(tensor), {});
    if (!rows) co_return result.cut_due;
    if (adds) rows->inc(entry, 1, 1);
    co_await rows->clock(1);
    if (adds) acknowledged_rows_.push_back(entry);
    co_return result.cut_due;
  }

  void note_side(std::uint32_t rank) {
    const auto host = rank < options_.workers ? fmt::format("worker {}", rank) : "late worker";
    if (split_) sides_that_acknowledged_.insert(split_->first.contains(host));
  }

  // Returns whether the job is done.
  awaitable<bool> cut(Worker& worker, Table table, std::optional<SparseTable<float>> rows) {
    const std::string state = world_.elapsed() > ends_at_ ? "done" : "";
    const auto acknowledged = acknowledged_;
    const auto acknowledged_rows = acknowledged_rows_;
    if (std::exchange(switches_, false)) {
      Consistency next = preset(mode_names()[draw(consistency_.compression.codec == Codec::none ? 4 : 3)]);
      next.compression = consistency_.compression;
      has_ring_ |= next.on_ring;
      co_await worker.replan(table, Add{}, next, {}, state);
      ++totals_["switches"];
    } else if (draw(2) == 0) {
      const Snapshot snapshot = co_await worker.snapshot(state);
      lost_workers_ = worker.lost();
      check("a snapshot", snapshot.tables.at("stamps").tensors.at("c").weights, acknowledged);
    } else {
      co_await worker.cut(state);
    }
    const auto states = worker.states();
    lost_workers_ = worker.lost();
    for (std::size_t tensor = 0; tensor < tensors; ++tensor)
      check("a cut's weights", table.weights(tensor), acknowledged);
    if (rows) {
      std::vector<RowKey> keys(entries);
      std::iota(keys.begin(), keys.end(), 0);
      std::vector<float> read(2 * entries);
      co_await rows->read_rows(keys, read);
      for (std::size_t at = 0; at < entries; ++at) read[at] = read[2 * at + 1];
      check("the rows", std::span(read).first(entries), acknowledged_rows, true);
    }
    co_return std::ranges::count(states, "done") > 0;
  }

  void check(std::string_view what, std::span<const float> values, const std::vector<std::size_t>& acknowledged,
             bool are_rows = false) const {
    for (std::size_t at = 0; at < entries; ++at)
      ASSERT_TRUE(values[at] == 0 || (values[at] == 1 && sent_.contains(at)))
          << what << " hold " << values[at] << " at " << at;
    for (const auto at : acknowledged) {
      // When a ring loses both copies of a chunk, the survivors are told that the step is incomplete.
      if (!are_rows && has_ring_ && !must_finish_ && at == last_acknowledged_.at(at / most_pushes) && lost_workers_ > 1)
        continue;
      ASSERT_EQ(values[at], 1) << what << " lack push " << at % most_pushes << " of worker " << at / most_pushes;
    }
  }

  Simulation world_;
  std::map<std::string, int>& totals_;
  Consistency consistency_;
  Options options_;
  bool has_rows_;
  bool bounds_rows_ = draw(2) == 0;
  std::vector<std::string> hosts_;
  std::set<std::string> struck_;
  std::optional<std::pair<std::set<std::string>, Duration>> split_;  // One side, and since when.
  std::set<bool> sides_that_acknowledged_;
  std::map<std::size_t, std::size_t> last_acknowledged_;  // By rank.
  bool has_ring_ = consistency_.on_ring;
  bool has_begun_ = false;
  std::string leaving_shard_;
  bool switches_ = false;
  bool wants_cut_ = false;
  bool must_finish_ = true;
  Duration ends_at_{};
  std::set<std::size_t> sent_;
  std::vector<std::size_t> acknowledged_;
  std::vector<std::size_t> acknowledged_rows_;
  std::uint32_t lost_workers_ = 0;
  int finishers_ = 0;
};

TEST(Chaos, EveryAcknowledgedUpdateIsAppliedOnce) {
  std::map<std::string, int> totals;
  const auto count = for_each_seed(PACELINE_SANITIZED ? 45 : 450, [&](auto seed) { Ledger(seed, totals).run(); });
  fmt::print("{} seeds: {}\n", count, testing::PrintToString(totals));
  if (count < 40 || HasFailure()) return;
  EXPECT_EQ(totals.size(), 7U) << "some blow or ending never came about";
  EXPECT_GT(totals["finished"], 2 * totals["failed"]);
}

}  // namespace
}  // namespace paceline::test
