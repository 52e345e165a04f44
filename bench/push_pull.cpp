// push_pull/<transport>/<bytes>: one worker here and one shard in a second process, with plain SGD on the shard.

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include <benchmark/benchmark.h>
#include <paceline/paceline.hpp>

#include "transport/network.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;
using Time = std::chrono::steady_clock;

constexpr std::string_view serve_flag = "--serve";

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

// The second process. It takes whichever transport the worker asks for, and ends with the job.
void serve() {
  asio::io_context loop(1);
  const auto start_shard = [&](const std::string& address) {
    asio::co_spawn(loop, run_shard({.coordinator = address}), rethrow);
    std::puts(address.c_str());
    std::fflush(stdout);
  };
  asio::co_spawn(loop, run_coordinator({}, start_shard), rethrow);
  loop.run();
}

awaitable<void> measure(benchmark::State& state, Options options) {
  Worker worker = co_await Worker::join(options);
  const std::vector<TensorSpec> tensors{{"weights", {static_cast<std::size_t>(state.range(0)) / sizeof(float)}}};
  const Table table = co_await worker.dense("bench", tensors, Sgd{.lr = 1}, bsp());
  std::ranges::fill(table.gradient(0), 1.0F);
  co_await table.push_pull(1);  // Touches every page.

  std::vector<double> rounds_us;
  rounds_us.reserve(static_cast<std::size_t>(state.max_iterations));
  while (state.KeepRunning()) {
    const auto start = Time::now();
    co_await table.push_pull(1);
    rounds_us.push_back(std::chrono::duration<double, std::micro>(Time::now() - start).count());
  }
  const auto expected = -std::min(static_cast<float>(table.clock()), 0x1p24F);  // Beyond that, a float cannot count.
  if (std::ranges::count(table.weights(0), expected) != std::ssize(table.weights(0))) throw Error("wrong weights");
  std::ranges::sort(rounds_us);
  state.counters["p50_us"] = rounds_us[rounds_us.size() / 2];
  state.counters["p99_us"] = rounds_us[rounds_us.size() * 99 / 100];
  co_await worker.leave();
}

void push_pull(benchmark::State& state, Transport transport) {
  const auto command = fmt::format("exec \"$PACELINE_BENCH\" {}", serve_flag);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> server(::popen(command.c_str(), "r"), ::pclose);
  std::array<char, 128> address{};
  if (!server || std::fscanf(server.get(), "%127s", address.data()) != 1)
    throw Error("the shard's process did not start");
  asio::io_context loop(1);
  asio::co_spawn(loop, measure(state, {.coordinator = address.data(), .transport = transport}), rethrow);
  loop.run();
}

void register_cases() {
  for (const auto transport : {Transport::tcp, Transport::shm, Transport::rdma}) {
    const auto name = fmt::format("push_pull/{}", to_string(transport));
    try {
      (void)require_transport(transport);
    } catch (const Error& error) {
      fmt::print(stderr, "{} is left out: {}\n", name, error.what());
      continue;
    }
    auto* cases = benchmark::RegisterBenchmark(name.c_str(), push_pull, transport)->Unit(benchmark::kMicrosecond);
    for (const int bytes : {256, 64 << 10, 1 << 20, 16 << 20, 100 << 20}) cases->Arg(bytes);
  }
}

}  // namespace
}  // namespace paceline

int main(int count, char** words) try {
  if (count == 2 && words[1] == paceline::serve_flag) {
    paceline::serve();
    return 0;
  }
  ::setenv("PACELINE_BENCH", words[0], 1);  // So that the shell takes the path as it is.
  benchmark::Initialize(&count, words);
  if (benchmark::ReportUnrecognizedArguments(count, words)) return 2;
  paceline::register_cases();
  benchmark::RunSpecifiedBenchmarks();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "paceline-bench: %s\n", error.what());
  return 1;
}
