// Two workers fit y = 3x + 1 under bounded staleness. The whole job runs in this process; on a cluster, each of the
// four coroutines would be a process of its own, started with the same options.

#include <cstdio>
#include <random>

#include <boost/asio/io_context.hpp>
#include <boost/asio/thread_pool.hpp>
#include <paceline/paceline.hpp>

namespace asio = boost::asio;

namespace {

asio::awaitable<void> fit(paceline::Options options) {
  asio::thread_pool compute(1);
  std::mt19937 random(options.rank);
  const std::vector<paceline::TensorSpec> tensors{{.name = "slope", .shape = {1}}, {.name = "offset", .shape = {1}}};

  auto worker = co_await paceline::Worker::join(options);
  auto table = co_await worker.dense("line", tensors, paceline::Sgd{.lr = 0.1F}, paceline::ssp(3));
  while (table.samples() < 2000) {
    auto step = table.begin(1);
    co_await paceline::run_on(compute, [&] {
      const float x = std::uniform_real_distribution<float>(-1, 1)(random);
      const float error = table.weights(0)[0] * x + table.weights(1)[0] - (3 * x + 1);
      table.gradient(0)[0] = error * x;
      step.ready(0);  // It may travel while the rest is computed.
      table.gradient(1)[0] = error;
      step.ready(1);
    });
    co_await step.finish();
  }
  co_await worker.cut();  // Now every worker has the same weights.
  if (worker.rank() == 0) std::printf("y = %.2f x + %.2f\n", table.weights(0)[0], table.weights(1)[0]);
  co_await worker.leave();
}

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

}  // namespace

int main() try {
  asio::io_context loop;
  paceline::Options options{.workers = 2, .shards = 1};
  const auto start_the_rest = [&](const std::string& address) {
    options.coordinator = address;
    asio::co_spawn(loop, paceline::run_shard(options), rethrow);
    for (options.rank = 0; options.rank < options.workers; ++options.rank) asio::co_spawn(loop, fit(options), rethrow);
  };
  asio::co_spawn(loop, paceline::run_coordinator(options, start_the_rest), rethrow);
  loop.run();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
