// Subscribers, beside jobs whose pushes show in every value which ones it holds.

#include <numeric>

#include <boost/asio/co_spawn.hpp>

#include "runtime/server/captures.hpp"
#include "runtime/subscriber/subscriber_role.hpp"
#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/seeds.hpp"

namespace paceline::test {
namespace {

using testing::Each;
using testing::IsEmpty;

// A push of this worker adds so much.
float push_value_of(std::uint32_t rank) { return static_cast<float>(1 << (8 * rank)); }

float sum_of_pushes(const std::map<std::uint32_t, std::uint64_t>& clocks) {
  float sum = 0;
  for (const auto& [rank, clock] : clocks) sum += push_value_of(rank) * static_cast<float>(clock);
  return sum;
}

awaitable<Subscriber> subscribe_in(Simulation& world, std::string table) {
  return SubscriberRole::connect(world.environment_of("reader"), {.coordinator = "head:1"}, {std::move(table)});
}

// Runs `read` again and again from the start of the job, until it throws.
class ReadingLoop {
 public:
  using Read = std::function<awaitable<void>(const Subscriber&)>;

  ReadingLoop(Simulation& world, std::string table, Read read) {
    boost::asio::co_spawn(
        world.loop, run(world, std::move(table), std::move(read)),
        [this](const std::exception_ptr& failure) { ending = error_of([&] { std::rethrow_exception(failure); }); });
  }

  std::string ending = "(it still reads)";
  std::size_t reads = 0;

 private:
  awaitable<void> run(Simulation& world, std::string table, Read read) {
    const Subscriber subscriber = co_await subscribe_in(world, table);
    for (;; ++reads) {
      co_await read(subscriber);
      co_await world.sleep(world.random_duration(20ms));
    }
  }
};

// Tensors leave at uneven times, so chunks take the workers' pushes in different orders.
awaitable<void> push_unevenly(Simulation& world, Table table, std::uint32_t rank, std::uint64_t clocks) {
  const auto pace = std::array{0ms, 1ms, 4ms}[world.random() % 3];
  while (table.clock() < clocks) {
    fill_gradient(table, push_value_of(rank));
    Step step = table.begin(1);
    for (std::size_t tensor = toy_tensors.size(); tensor-- > 0;) {
      co_await world.sleep(world.random_duration(pace));
      step.ready(tensor);
    }
    co_await step.finish();
  }
}

TEST(Subscriber, SeesEachPushInAllOfADenseTableOrInNoneAlsoThroughFailovers) {
  std::set<float> versions;
  for_each_seed(PACELINE_SANITIZED ? 6 : 36, [&](std::uint64_t seed) {
    Simulation world(seed);
    Consistency consistency = std::array{bsp(), ssp(2), asp()}[seed % 3];
    consistency.push_scale = 1;
    const std::string victim = std::array{"nobody", "shard 0", "the coordinator"}[seed / 3 % 3];
    std::map<std::uint32_t, Table> tables;
    std::uint64_t last_version = 0;
    ReadingLoop reader(world, "t", [&](const Subscriber& subscriber) -> awaitable<void> {
      std::map<std::uint32_t, std::uint64_t> acknowledged;
      for (const auto& [rank, table] : tables) acknowledged[rank] = table.clock();
      co_await subscriber.pull();
      const auto clocks = subscriber.clocks();
      if (clocks.size() < 3) co_return;  // The job is ending.
      for (const TensorSpec& tensor : toy_tensors)
        EXPECT_THAT(subscriber.weights(tensor.name), Each(sum_of_pushes(clocks)));
      for (const auto& [rank, clock] : clocks) {
        EXPECT_GE(clock, std::max(acknowledged[rank], subscriber.version()));
        EXPECT_TRUE(!consistency.in_rounds || clock == subscriber.version());
      }
      EXPECT_GE(subscriber.version(), std::exchange(last_version, subscriber.version()));
      versions.insert(sum_of_pushes(clocks));
    });
    auto errors = world.run(job_of(3, 2 + seed % 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, consistency);
      tables.emplace(worker.rank(), table);
      if (worker.rank() == 0) world.schedule("", 100ms + world.random_duration(200ms), [&] { world.kill(victim); });
      co_await push_unevenly(world, table, worker.rank(), 100);
      co_await worker.cut();
      co_await world.sleep(1s);
    });
    errors.erase(victim);
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_EQ(last_version, 100U);
    EXPECT_THAT(reader.ending, HasSubstr("has ended"));
  });
  EXPECT_GT(versions.size(), PACELINE_SANITIZED ? 20U : 200U);
}

TEST(Subscriber, ReadsWholeRowsAndUnderBspOneVersionOfAllShardsWhileTheyComeAndGo) {
  for_each_seed(PACELINE_SANITIZED ? 4 : 12, [&](std::uint64_t seed) {
    Simulation world(seed);
    const Consistency consistency = seed % 2 == 0 ? bsp() : ssp(3);
    std::vector<RowKey> keys(30);
    std::iota(keys.begin(), keys.end(), 0);
    constexpr std::size_t width = 50;
    std::set<std::uint64_t> versions;
    ReadingLoop reader(world, "t", [&](const Subscriber& subscriber) -> awaitable<void> {
      std::vector<std::int32_t> rows(keys.size() * width);
      co_await subscriber.read_rows(keys, rows);
      const auto least = static_cast<std::int32_t>(2 * subscriber.version());
      for (std::size_t at = 0; at < rows.size(); at += width) {
        EXPECT_THAT(std::span(rows).subspan(at, width),
                    Each(consistency.in_rounds ? least : std::max(least, rows[at])));
      }
      versions.insert(subscriber.version());
    });
    const Options options = job_of(2, 2);
    auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
      const auto table = co_await worker.sparse<std::int32_t>("t", RowSpec{width}, Add{}, consistency);
      const std::vector<std::int32_t> ones(keys.size() * width, 1);
      while (table.clocks() < 300) {
        table.inc_rows(keys, ones);
        co_await table.clock();
        if (table.clocks() == 50 && worker.rank() == 0) world.add_shard(options, "late shard");
        if (table.clocks() == 150 && worker.rank() == 0) world.ask_to_leave("shard 0");
        if (table.clocks() % 50 == 0) co_await world.sleep(100ms);
        if (table.clocks() % 50 == 0) co_await worker.cut();
      }
      co_await world.sleep(1s);
    });
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_GT(versions.size(), 12U);
    EXPECT_TRUE(versions.contains(300));
    EXPECT_THAT(reader.ending, HasSubstr("has ended"));
  });
}

TEST(Subscriber, AFrozenOneDelaysNoStepAndNoEndAndReadsOnWhenItWakes) {
  for_each_seed(8, [&](std::uint64_t seed) {
    Simulation world(seed);
    std::uint64_t version = 0;
    ReadingLoop reader(world, "t", [&](const Subscriber& subscriber) -> awaitable<void> {
      co_await subscriber.pull();
      version = subscriber.version();
      EXPECT_THAT(subscriber.weights("e"), Each(static_cast<float>(version)));
    });
    Duration left_at{};
    const auto errors = world.run(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, asp());
      for (int step = 0; step < 400; ++step) {
        if (step == 20 || step == 399)
          world.schedule("", world.random_duration(30ms), [&] { world.freeze("reader", 20s); });
        const auto start = world.elapsed();
        fill_gradient(table, 1);
        co_await table.push_pull(1);
        EXPECT_LT(world.elapsed() - start, 100ms);
        co_await world.sleep(100ms);
      }
      left_at = world.elapsed();
    });
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_LT(world.ended_at.at("shard 0") - left_at, 500ms);
    EXPECT_GE(version, 398U);
  });
}

TEST(Subscriber, AShardKeepsFewVersionsOfALargePartition) {
  const Scheduler scheduler(bsp(), 0);
  const std::vector<float> chunk(1 << 18);
  for (const auto& [mebibytes, most] : {std::pair<std::size_t, std::size_t>(1000, 2), {32, 8}}) {
    Captures captures({mebibytes, [&](std::size_t /*chunk*/) -> const Scheduler& { return scheduler; },
                       [&](std::size_t /*chunk*/) { return std::span(chunk); }});
    std::vector<std::shared_ptr<Captures::Capture>> held;
    while (captures.has_room() && held.size() < 100) held.push_back(captures.begin({}, [](const auto& /*whole*/) {}));
    EXPECT_EQ(held.size(), most);
    held.pop_back();
    EXPECT_TRUE(captures.has_room());
  }
}

TEST(Subscriber, AnExpiredRowIsGoneFromEveryCopyAndStartsAfresh) {
  const Scratch scratch;
  const RowSpec spec{.initial = {.mean = 10}, .expire_after = 4};
  for (const bool resumes : {false, true}) {
    Simulation world(0);
    const auto errors = world.run(job_of(1, 2), [&](Worker& worker) -> awaitable<void> {
      const auto table = co_await worker.sparse("t", spec, Sgd{.lr = 1, .momentum = 0.5F}, bsp());
      const Subscriber subscriber = co_await subscribe_in(world, "t");
      const std::array<RowKey, 6> keys{1, 2, 3, 4, 5, 6};
      std::array<float, 6> rows{};
      const auto push = [&] {
        rows.fill(1);
        table.inc_rows(keys, rows);
        return table.clock();
      };
      const auto expect_rows = [&](float value) -> awaitable<void> {
        co_await subscriber.read_rows(keys, rows);
        EXPECT_THAT(rows, Each(value)) << table.clocks();
      };
      co_await push();
      co_await expect_rows(9);
      if (resumes) {
        co_await worker.resume(scratch.path() / "saved");
      } else {
        for (int clock = 0; clock < 4; ++clock) {
          Pin pin = co_await worker.pin();
          co_await pin.save_incremental(scratch.path() / "saved");
          co_await expect_rows(9);
          co_await table.clock();
        }
        Pin pin = co_await worker.pin();
        co_await pin.save_incremental(scratch.path() / "saved");
        co_await expect_rows(10);
        world.kill("shard 0");
      }
      co_await expect_rows(10);
      co_await push();
      co_await expect_rows(9);
    });
    EXPECT_EQ(errors.size(), resumes ? 0U : 1U);
  }
}

TEST(Subscriber, WhatItCannotReadIsRefusedByNameAndTheJobGoesOn) {
  Simulation world(0);
  const auto refusal = [&](auto work) -> awaitable<std::string> {
    try {
      co_await std::move(work);
    } catch (const Error& error) {
      co_return error.what();
    }
    co_return "(no error)";
  };
  const auto errors = world.run(job_of(1), [&](Worker& worker) -> awaitable<void> {
    co_await worker.dense("mean", toy_tensors, Mean{}, bsp());
    co_await worker.dense("ring", toy_tensors, Add{}, allreduce());
    const Table table = co_await worker.dense("t", toy_tensors, Add{}, bsp());
    co_await worker.sparse("rows", RowSpec{2}, Add{}, bsp());
    co_await train_toy(table, 0, 1);
    std::vector<std::string> why;
    for (const auto* name : {"mean", "ring", "typo"}) why.push_back(co_await refusal(subscribe_in(world, name)));
    EXPECT_LT(world.elapsed(), 5s);
    const Subscriber dense = co_await subscribe_in(world, "t");
    const Subscriber sparse = co_await subscribe_in(world, "rows");
    const RowKey key = 0;
    std::array<float, 2> floats{};
    std::array<std::int32_t, 2> integers{};
    why.push_back(error_of([&] { return dense.weights("a"); }));
    why.push_back(co_await refusal(dense.read_rows({&key, 1}, floats)));
    why.push_back(co_await refusal(sparse.pull()));
    why.push_back(co_await refusal(sparse.read_rows({&key, 1}, integers)));
    why.push_back(co_await refusal(sparse.read_rows({}, floats)));
    EXPECT_THAT(why,
                testing::ElementsAre(HasSubstr("only averages"), HasSubstr("lies on the workers"),
                                     HasSubstr("no table 'typo'"), HasSubstr("before a pull"), HasSubstr("is dense"),
                                     HasSubstr("is sparse"), HasSubstr("holds floats"), HasSubstr("width of 2")));
    for (const bool is_new : {true, false}) {
      const auto before = world.bytes_carried;
      const bool has_changed = co_await dense.pull();
      EXPECT_EQ(has_changed, is_new);
      EXPECT_EQ(world.bytes_carried - before > 20'000, is_new);
    }
  });
  EXPECT_THAT(errors, IsEmpty());
}

}  // namespace
}  // namespace paceline::test
