// A lost shard is replaced, and the workers fill the new one from their own copies.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::AnyOf;
using testing::Contains;
using testing::Each;
using testing::Key;
using testing::StartsWith;

constexpr float first_value = 1000;

// Every push adds 1 to every element, from first_value. Workers 1 and 2 are lost with their shards.
class Outage {
 public:
  explicit Outage(std::uint64_t seed) : world_(seed), mode_(mode_names()[seed % 3]) { world_.replaces_shards = true; }

  // Returns how many steps were incomplete.
  int run() {
    const Options options = job_of(4, 4);
    Options late = options;
    late.rank = Options::next_rank;
    world_.add_guest(late, "late", 300ms + world_.random_duration(600ms));
    const auto errors = world_.run(options, [this](Worker& worker) { return work(worker); });
    EXPECT_THAT(errors,
                Each(Key(AnyOf("worker 1", "shard 1", "worker 2", "shard 2", "late", StartsWith("replacement")))));
    EXPECT_THAT(world_.warnings, Contains(HasSubstr("its chunks are rebuilt")).Times(2));
    EXPECT_THAT(ends_, Contains(Key(0)));
    for (const auto& [rank, weights] : ends_) EXPECT_TRUE(weights == ends_.at(3)) << "worker " << rank << " differs";
    return incomplete_;
  }

 private:
  // The second often falls into the repair of the first.
  void plan_faults() {
    auto when = 20ms + world_.random_duration(300ms);
    for (const int rank : {1, 2}) {
      world_.schedule("", when, [this, rank, freezes = world_.random() % 4 == 0] {
        for (const auto& host : {fmt::format("worker {}", rank), fmt::format("shard {}", rank)}) {
          freezes ? world_.freeze(host, 20s) : world_.kill(host);
        }
      });
      when += world_.random_duration(world_.random() % 2 == 0 ? 60ms : 200ms);
    }
  }

  static awaitable<void> wait_for_all(Worker& worker) {
    while (true) {
      const auto states = co_await worker.cut("done");
      if (std::ranges::count(states, "passing") == 0) co_return;
    }
  }

  awaitable<void> work(Worker& worker) {
    const std::vector<float> initial(6000, first_value);
    const std::vector<TensorSpec> tensors{{"w", {initial.size()}, initial}};
    const Table table = co_await worker.dense("t", tensors, Add{}, mode_preset(mode_, {.staleness = 2}));
    if (worker.rank() == 0) plan_faults();
    bool has_replanned = false;
    while (table.clock() < 60) {
      co_await world_.sleep(10ms + world_.random_duration(10ms));
      std::ranges::fill(table.gradient(0), 1.0F);
      if (world_.random() % 40 == 0) worker.call_cut();
      ++pushes_;
      const StepResult result = co_await table.push_pull(1);
      incomplete_ += result.incomplete ? 1 : 0;
      EXPECT_TRUE(result.cut_due || !result.incomplete);
      if (!result.cut_due) continue;
      const std::vector before(table.weights(0).begin(), table.weights(0).end());
      if (worker.rank() == 3 && !std::exchange(has_replanned, true)) {
        co_await worker.replan(table, Add{}, mode_preset(mode_, {.staleness = 3}), {}, "passing");
      } else {
        co_await worker.cut("passing");
      }
      // No zeros and nothing twice; and it goes back no further than to the oldest copy of any worker.
      const auto [least, most] = std::ranges::minmax(table.weights(0));
      EXPECT_GE(least, std::max(first_value, std::ranges::min(before) - 16));
      EXPECT_LE(most, first_value + static_cast<float>(pushes_));
    }
    co_await wait_for_all(worker);
    const std::vector before(table.weights(0).begin(), table.weights(0).end());
    const StepResult result = co_await table.push_pull(1);
    if (worker.rank() == 1 || worker.rank() == 2) co_return;
    EXPECT_FALSE(result.incomplete);
    co_await table.pull();
    for (std::size_t at = 0; at < before.size(); at += 500) EXPECT_GT(table.weights(0)[at], before[at]);
    co_await wait_for_all(worker);
    if (worker.rank() < 4) ends_[worker.rank()].assign(table.weights(0).begin(), table.weights(0).end());
  }

  Simulation world_;
  std::string_view mode_;
  int pushes_ = 0;
  int incomplete_ = 0;
  std::map<std::uint32_t, std::vector<float>> ends_;
};

TEST(Replacement, NeverServesZerosAndTheRestGoOn) {
  int incomplete = 0;
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 9 : 300) && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    incomplete += Outage(seed).run();
  }
  EXPECT_GT(incomplete, 0);
}

TEST(Replacement, AtAnyMomentOfALoadLosesNoneOfIt) {
  for (std::uint64_t seed = 0; seed < (PACELINE_SANITIZED ? 5 : 100); ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    world.replaces_shards = true;
    world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      Snapshot snapshot = co_await worker.snapshot();
      std::ranges::fill(snapshot.tables.at("t").tensors.at("b").weights, 7.0F);
      if (worker.rank() == 0) {
        world.schedule("", world.random_duration(60ms), [&] { world.kill("shard 1"); });
        co_await worker.cut();
      } else {
        co_await worker.load(std::move(snapshot));
      }
      co_await world.sleep(1s);
      co_await worker.cut();
      EXPECT_TRUE(std::ranges::all_of(table.weights(1), [](float value) { return value == 7; }));
    });
    EXPECT_EQ(world.replacements, 1);
  }
}

TEST(Replacement, LeavesTheOtherShardsTheirRulesState) {
  Simulation world(0);
  world.replaces_shards = true;
  const auto errors = world.run(job_of(2, 2), [&](Worker& worker) -> awaitable<void> {
    const Table table = co_await worker.dense("t", toy_tensors, Sgd{.lr = 1, .momentum = 0.5F}, bsp());
    fill_gradient(table, 4);
    co_await table.push_pull(1);
    co_await world.sleep(1s);
    world.kill("shard 1");
    co_await world.sleep(1s);
    const Snapshot snapshot = co_await worker.snapshot();
    const TensorState& tensor = snapshot.tables.at("t").tensors.at("b");
    EXPECT_THAT(tensor.weights, Each(-4.0F));
    EXPECT_THAT(tensor.slots.at("momentum_buffer"), AllOf(Contains(4.0F), Contains(0.0F), Each(AnyOf(0.0F, 4.0F))));
    EXPECT_EQ(table.samples(), 2U);
  });
  EXPECT_THAT(errors, testing::ElementsAre(Key("shard 1")));
}

}  // namespace
}  // namespace paceline::test
