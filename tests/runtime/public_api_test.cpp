// The library as a user links it: real threads, real links, and mistakes.

#include <future>
#include <limits>

#include <boost/asio/io_context.hpp>
#include <boost/asio/thread_pool.hpp>
#include <paceline/paceline.hpp>

#include "tests/runtime/servers.hpp"
#include "tests/runtime/toy_model.hpp"
#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

namespace asio = boost::asio;

void mark_all(auto& step) {
  for (std::size_t tensor = toy_tensors.size(); tensor-- > 0;) step.ready(tensor);
}

asio::awaitable<void> train_with_coroutines(Options options, Weights& result) {
  asio::thread_pool compute(1);
  Worker worker = co_await Worker::join(options);
  const Table table = co_await worker.dense("t", toy_tensors, Adam{}, bsp());
  for (int round = 0; round < 20; ++round) {
    Step step = table.begin(8);
    co_await run_on(compute, [&] {
      fill_toy_gradient(table, options.rank);
      mark_all(step);
    });
    co_await step.finish();
  }
  result = weights_of(table);
  co_await worker.leave();
}

Weights train_blocking(Options options) {
  options.rank = 1;
  blocking::Worker worker(options);
  auto table = worker.dense("t", toy_tensors, Adam{}, bsp());
  for (int round = 0; round < 20; ++round) {
    auto step = table.begin(8);
    fill_toy_gradient(table, 1);
    mark_all(step);
    step.finish();
  }
  worker.leave();
  return weights_of(table);
}

Weights train_both_ways(Transport transport, std::uint32_t shards, std::uint32_t window, std::uint32_t threads = 1) {
  Options options = job_of(2, shards, window);
  options.shard_threads = threads;
  options.transport = transport;
  Servers servers(options);
  auto theirs = std::async(std::launch::async, train_blocking, servers.options);
  Weights ours;
  asio::io_context loop;
  asio::co_spawn(loop, train_with_coroutines(servers.options, ours),
                 [](const std::exception_ptr& failure) { EXPECT_FALSE(failure); });
  loop.run();
  EXPECT_TRUE(theirs.get() == ours);
  EXPECT_EQ(servers.failure(), "");
  return ours;
}

TEST(PublicApi, CoroutineAndBlockingWorkersGetTheSameBitsOnEveryTransport) {
  const Weights expected = train_both_ways(Transport::tcp, 1, 0);
  EXPECT_NE(expected[1][0], 0);
  EXPECT_TRUE(train_both_ways(Transport::tcp, 3, 1) == expected);
  EXPECT_TRUE(train_both_ways(Transport::automatic, 1, 1) == expected);
  EXPECT_TRUE(train_both_ways(Transport::automatic, 3, 0) == expected);
  EXPECT_TRUE(train_both_ways(Transport::automatic, 2, 0, 3) == expected);
}

TEST(PublicApi, AProgramThatNeverLeavesEndsItsJob) {
  Servers servers(job_of(1));
  {
    (void)blocking::Worker(servers.options).dense("t", toy_tensors, Add{}, asp()).push(1);
  }
  EXPECT_THAT(servers.failure(), HasSubstr("worker 0 ended without leaving"));
}

TEST(PublicApi, AShardsThreadThatCannotStartFailsTheJobWithItsCause) {
  const Scratch scratch;
  std::filesystem::create_directories(scratch.path() / "events/shard-0.1.jsonl");
  Options options{.shard_threads = 2, .run_folder = scratch.path()};
  Servers servers(options);
  EXPECT_THAT(servers.failure(), HasSubstr("cannot write the event log"));
}

TEST(PublicApi, AMistakeIsExplainedAndSpoilsNothing) {
  Servers servers(job_of(1));
  blocking::Worker worker(servers.options);
  const auto declaring = [&](const std::vector<TensorSpec>& tensors, Rule rule = Add{}) {
    return error_of([&] { return worker.dense("t", tensors, rule, bsp()); });
  };
  const std::vector<float> values{1, std::numeric_limits<float>::quiet_NaN()};
  EXPECT_THAT(declaring({{"a", {1}}, {"a", {2}}}), HasSubstr("two tensors called 'a'"));
  EXPECT_THAT(declaring({{"a", {3}, values}}), HasSubstr("has 2 values where its shape needs 3"));
  EXPECT_THAT(declaring({{"a", {2}, values}}), HasSubstr("NaN"));
  EXPECT_THAT(declaring({{"a", {1ULL << 32, 1ULL << 32}}}), HasSubstr("larger than 1 TiB"));
  EXPECT_THAT(declaring({}, Sgd{.lr = -1}), HasSubstr("lr is -1"));

  auto table = worker.dense("t", toy_tensors, Add{}, bsp());
  EXPECT_THAT(declaring({}), HasSubstr("already a table called 't'"));
  EXPECT_THAT(error_of([&] { return table.weights(5); }), HasSubstr("no tensor 5"));
  Snapshot snapshot = worker.snapshot();
  snapshot.tables["t"].tensors["e"].shape = {7};
  EXPECT_THAT(error_of([&] { worker.load(snapshot); }),
              HasSubstr("tensor 'e' of table 't' in the snapshot has shape [7]"));

  EXPECT_THAT(error_of([&] { table.push(~std::uint64_t{0}); }), HasSubstr("the limit is 2^40"));

  table.gradient(0)[0] = 2;
  auto step = table.begin(1);
  step.ready(0);
  EXPECT_THAT(error_of([&] { step.ready(0); }), HasSubstr("marked twice"));
  EXPECT_THAT(error_of([&] { table.pull(); }), HasSubstr("an operation under way"));
  EXPECT_THAT(error_of([&] { worker.cut(); }), HasSubstr("an operation under way"));
  step.finish();
  EXPECT_THAT(error_of([&] { step.finish(); }), HasSubstr("is finished"));
  EXPECT_EQ(table.weights(0)[0], 2);

  worker.leave();
  EXPECT_THAT(error_of([&] { table.pull(); }), HasSubstr("has left"));
  EXPECT_EQ(servers.failure(), "");
}

}  // namespace
}  // namespace paceline::test
