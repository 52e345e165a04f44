// The barrier's cost, the collectives on bytes, and who is blamed on a busy host.

#include "tests/runtime/simulation.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"

namespace paceline::test {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;

std::string text_of_size(std::size_t bytes) {
  std::string text(bytes, '\0');
  for (std::size_t at = 0; at < bytes; ++at) text[at] = static_cast<char>(at * 2654435761U >> 13);
  return text;
}

std::string count_of_states(const std::vector<std::string>& states) {
  return std::to_string(states.size() - static_cast<std::size_t>(std::ranges::count(states, "")));
}

// Each worker brings 100 bytes, and all get a reduction of them.
std::uint64_t bytes_of_a_barrier(std::uint32_t workers) {
  Simulation world(0);
  Options options = job_of(workers, 2);
  options.gathers_states = false;
  std::uint64_t before = 0;
  std::uint64_t after = 0;
  const auto errors = world.run(options, [&](Worker& worker) -> awaitable<void> {
    co_await world.sleep(1s - world.elapsed());
    if (before == 0) before = world.bytes_carried;
    co_await worker.cut(std::string(100, 'x'));
    const auto count = co_await worker.reduce(count_of_states);
    EXPECT_EQ(count, std::to_string(workers));
    after = world.bytes_carried;
    co_await world.sleep(1500ms - world.elapsed());
  });
  EXPECT_THAT(errors, IsEmpty());
  return after - before;
}

TEST(Group, ABarriersBytesGrowAsItsWorkersDo) {
  const auto few = bytes_of_a_barrier(PACELINE_SANITIZED ? 25 : 400);
  const auto many = bytes_of_a_barrier(PACELINE_SANITIZED ? 256 : 4096);
  fmt::print("{} bytes, and {} with 10.24 times the workers\n", few, many);
  EXPECT_LE(many, 12 * few);
}

TEST(Group, MessagesOfAnySizeReachTheirSubsetsInOrder) {
  const std::array<std::size_t, 5> sizes{0, 20'000, 512 << 10, 1, (9 << 20) + 3};
  for (const std::uint32_t shards : {0, 1, 3}) {
    Simulation world(shards);
    int received = 0;
    const auto errors = world.run(job_of(4, shards), [&](Worker& worker) -> awaitable<void> {
      for (std::size_t at = 0; at < sizes.size(); ++at) {
        const std::set<std::uint32_t> ranks = at % 2 == 0 ? std::set{0U, 2U} : std::set{2U, 3U};
        if (at == 1) co_await worker.cut();
        if (worker.rank() == 1) co_await worker.send(ranks, text_of_size(sizes[at]));
        if (!ranks.contains(worker.rank())) continue;
        const auto message = co_await worker.receive(1);
        received += message == text_of_size(sizes[at]) ? 1 : 0;
      }
    });
    EXPECT_THAT(errors, IsEmpty());
    EXPECT_EQ(received, 10);
  }
}

TEST(Group, ALossAtAnyMomentGivesAWholeMessageOrNoneAndHoldsNobody) {
  const auto text = text_of_size(std::size_t{10} << 20);
  std::map<bool, int> outcomes;
  constexpr int seeds = PACELINE_SANITIZED ? 6 : 30;
  const Duration slice = Duration(40ms) / seeds;  // One for each seed, so that even a few cover the whole transfer.
  for (int seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(seed);
    Simulation world(seed);
    const std::string victim = std::array{"worker 0", "worker 1", "shard 1"}.at(seed % 3);
    const auto errors = world.run(job_of(4, 2), [&](Worker& worker) -> awaitable<void> {
      co_await worker.dense("t", toy_tensors, Add{}, bsp());
      if (worker.rank() == 0) {
        world.schedule("", seed * slice + world.random_duration(slice), [&] { world.kill(victim); });
        const std::set<std::uint32_t> ranks{1, 2, 3};
        co_await worker.send(ranks, text);
      } else if (worker.rank() < 3) {  // The last never takes it.
        const auto message = co_await worker.receive(0);
        EXPECT_TRUE(!message || message == text);
        ++outcomes[message.has_value()];
      }
      co_await worker.cut();
      co_await world.sleep(1s);
      co_await worker.cut();
    });
    EXPECT_THAT(errors, ElementsAre(Key(victim)));
  }
  EXPECT_EQ(outcomes.size(), 2U);
}

TEST(Group, OneWorkerReducesAndAnotherIfThatIsLost) {
  Simulation world(0);
  std::vector<std::uint32_t> reducers;
  const auto errors = world.run(job_of(5), [&](Worker& worker) -> awaitable<void> {
    co_await worker.cut(worker.rank() == 4 ? "" : "state");
    const std::function reduce = [&](const std::vector<std::string>& states) {
      reducers.push_back(worker.rank());
      if (reducers.size() == 1) world.kill(fmt::format("worker {}", worker.rank()));
      return count_of_states(states);
    };
    const auto count = co_await worker.reduce(reduce);
    EXPECT_EQ(count, "4");
    co_await worker.cut();
  });
  ASSERT_EQ(reducers.size(), 2U);
  EXPECT_THAT(errors, ElementsAre(Key(fmt::format("worker {}", reducers[0]))));
}

// It runs for a moment every 4 s, which is well within the 10 s of silence that the others allow.
TEST(Group, AProcessThatIsSeldomScheduledNeitherBlamesNorIsBlamed) {
  for (const std::string host : {"worker 1", "shard 0", "the coordinator"}) {
    Simulation world(0);
    const auto errors = world.run(job_of(2), [&](Worker& worker) -> awaitable<void> {
      const Table table = co_await worker.dense("t", toy_tensors, Add{}, bsp());
      for (int turn = 0; turn < 20 && worker.rank() == 0; ++turn) {
        world.schedule("", turn * 4010ms, [&] { world.freeze(host, 4s); });
      }
      co_await world.sleep(90s);
      co_await table.push_pull(1);
    });
    EXPECT_THAT(errors, IsEmpty()) << host;
  }
}

}  // namespace
}  // namespace paceline::test
