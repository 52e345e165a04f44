// Whole rounds through the public API: push_pull, all_reduce, fan_in and small_tensors.

#include <cmath>

#include <boost/asio/io_context.hpp>
#include <paceline/paceline.hpp>

#include "base/errors.hpp"
#include "bench/cases.hpp"

namespace paceline::bench {
namespace {

namespace asio = boost::asio;
using asio::awaitable;

constexpr std::int64_t kib = 1024;
constexpr std::int64_t mib = 1024 * kib;

Options options_for(const Order& order) {
  return {.coordinator = order.address,
          .rank = order.rank,
          .workers = order.workers,
          .shards = order.shards,
          .transport = order.transport};
}

// Differs from place to place, so that a chunk in the wrong place shows.
float pattern(std::size_t tensor, std::size_t at) { return static_cast<float>(1 + (tensor + at) % 3); }

void fill(const Table& table, const Order& order, float offset) {
  for (std::size_t tensor = 0; tensor < order.pieces; ++tensor) {
    const auto gradient = table.gradient(tensor);
    for (std::size_t at = 0; at < gradient.size(); ++at) gradient[at] = pattern(tensor, at) + offset;
  }
}

// One more round, in which each worker's gradient is new and its own.
awaitable<void> verify(Table table, Order order) {
  fill(table, order, static_cast<float>(order.rank + 1));
  co_await table.push_pull(1);
  const double mean_offset = (order.workers + 1) / 2.0;
  const auto steps = static_cast<double>(table.clock());
  for (std::size_t tensor = 0; tensor < order.pieces; ++tensor) {
    const auto weights = table.weights(tensor);
    for (std::size_t at = 0; at < weights.size(); ++at) {
      const double expected =
          order.shards == 0 ? pattern(tensor, at) + mean_offset : -steps * pattern(tensor, at) - mean_offset;
      if (!(std::abs(weights[at] - expected) <= 0.01 + 1e-7 * std::abs(expected))) {
        throw running_error("wrong result: {} where {} belongs", weights[at], expected);
      }
    }
  }
}

// Worker 0 says how many rounds there are, and runs them in `lead`.
awaitable<void> work(Order order, std::function<awaitable<void>(Table)> lead) {
  const Options options = options_for(order);
  Worker worker = co_await Worker::join(options);
  std::vector<TensorSpec> tensors(order.pieces);
  for (std::size_t i = 0; i < tensors.size(); ++i)
    tensors[i] = {std::to_string(i), {order.bytes / order.pieces / sizeof(float)}};
  const Rule rule = order.shards == 0 ? Rule(Mean{}) : Rule(Sgd{.lr = 1});
  const Table table = co_await worker.dense("bench", tensors, rule, order.shards == 0 ? allreduce() : bsp());
  const auto states = co_await worker.cut(std::to_string(order.rounds));
  fill(table, order, 0);
  co_await table.push_pull(1);  // Touches every page.
  if (lead) co_await lead(table);
  for (auto rounds = lead ? 0 : std::stoull(states[0]); rounds > 0; --rounds) co_await table.push_pull(1);
  co_await verify(table, order);
  co_await worker.cut();  // So that worker 0 hears if another's result was wrong.
  co_await worker.leave();
}

void measure(benchmark::State& state, const Site& site, Order order) {
  order.task = "host";
  std::vector<std::unique_ptr<Partner>> partners;
  order.address = partners.emplace_back(site.start(order))->address();
  order.task = "worker";
  for (order.rank = order.shards == 0 ? 2 : 1; order.rank < order.workers; ++order.rank) {
    partners.push_back(site.here().start(order));
  }
  order.rank = 0;
  order.rounds = static_cast<std::uint64_t>(state.max_iterations);
  const auto lead = [&](Table table) -> awaitable<void> {
    Stopwatch watch(order.rounds);
    for (; state.KeepRunning(); watch.lap()) co_await table.push_pull(1);
    watch.report(state, order.bytes * (order.shards == 0 ? 1 : order.workers));  // Into one link.
    double memory = memory_of("self");
    for (const auto& partner : partners) memory += partner->memory_bytes();
    state.counters["memory_mib"] = std::round(memory / mib);
  };
  asio::io_context loop(1);
  asio::co_spawn(loop, work(order, lead), rethrow);
  loop.run();
}

awaitable<void> time_rounds(Table table, std::uint64_t rounds) {
  const auto start = std::chrono::steady_clock::now();
  for (std::uint64_t round = 0; round < rounds; ++round) co_await table.push_pull(1);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  announce(fmt::format("{}", time.count() / static_cast<double>(rounds)));
}

}  // namespace

void play_roles(const Order& order) {
  asio::io_context loop(1);
  const auto on_listening = [&](const std::string& address) {
    announce(address);
    if (order.task != "host") return;
    Order role = order;
    role.address = address;
    for (role.rank = 0; role.rank < order.shards; ++role.rank)
      asio::co_spawn(loop, run_shard(options_for(role)), rethrow);
    role.rank = 1;
    if (order.shards == 0) asio::co_spawn(loop, work(role, {}), rethrow);
  };
  if (order.task == "worker") {
    std::function<awaitable<void>(Table)> lead;
    if (order.rank == 0) lead = [&](Table table) { return time_rounds(std::move(table), order.rounds); };
    asio::co_spawn(loop, work(order, lead), rethrow);
  } else if (order.task == "shard") {
    asio::co_spawn(loop, run_shard(options_for(order)), rethrow);
  } else {
    asio::co_spawn(loop, run_coordinator(options_for(order), on_listening), rethrow);
  }
  loop.run();
}

void register_round_cases(const Site& site, Transport transport) {
  const auto add = [&](std::string_view family, const std::string& size, Order order) {
    order.transport = transport;
    const auto name = fmt::format("{}/{}/{}", family, to_string(transport), size);
    return benchmark::RegisterBenchmark(name.c_str(), measure, site, order)->Unit(benchmark::kMicrosecond);
  };
  for (const auto& [family, shards] : {std::pair{"push_pull", 1U}, std::pair{"all_reduce", 0U}}) {
    for (const std::uint64_t bytes : {std::int64_t{256}, 4 * kib, 64 * kib, mib, 16 * mib, 100 * mib}) {
      add(family, std::to_string(bytes), {.workers = 2 - shards, .shards = shards, .bytes = bytes});
    }
  }
  add("small_tensors", "1000x256", {.bytes = 256'000, .pieces = 1000});
  const std::vector<std::pair<std::uint32_t, std::uint64_t>> crowds{
      {4, 16 * mib}, {40, 16 * mib}, {2, 100 * mib}, {2, 1024 * mib}};
  for (const auto& [workers, bytes] : crowds) {
    // A fixed count, since finding one would set the job up again and again.
    add("fan_in", fmt::format("{}x{}", workers, bytes), {.workers = workers, .bytes = bytes})
        ->Iterations(static_cast<std::int64_t>(10240 * mib / (workers * bytes)))
        ->UseRealTime();
  }
}

}  // namespace paceline::bench
