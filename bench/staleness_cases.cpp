// What a scheduler costs, and what a bound gives against stragglers.

#include <random>

#include <boost/asio/io_context.hpp>
#include <boost/asio/steady_timer.hpp>
#include <paceline/paceline.hpp>

#include "base/errors.hpp"
#include "bench/cases.hpp"
#include "runtime/consistency/scheduler.hpp"
#include "transport/secret.hpp"

namespace paceline::bench {
namespace {

namespace asio = boost::asio;
using asio::awaitable;
using namespace std::chrono_literals;

struct Contender {
  std::string name;
  Consistency consistency;
  std::vector<std::filesystem::path> plugins;
};

// An iteration is one push from each worker, in a random order, and their reads.
void time_scheduler(benchmark::State& state, Contender contender) {
  const auto workers = static_cast<std::uint32_t>(state.range(0));
  if (contender.consistency.quorum) contender.consistency.quorum->pushes = workers / 2;
  Scheduler scheduler(contender.consistency, workers, make_policy(contender.consistency, contender.plugins));
  std::vector<Rank> order(workers);
  for (std::uint32_t rank = 0; rank < workers; ++rank) order[rank] = Rank{rank};
  scheduler.restart(order, {});
  std::ranges::shuffle(order, std::mt19937(1));
  std::uint64_t ruled = 0;
  for (double now = 0; state.KeepRunning(); ++now) {
    const auto version = scheduler.version();
    for (const Rank rank : order) {
      scheduler.on_push(rank, version, now);
      while (const auto ruling = scheduler.take_ruling()) ruled += ruling->pushes.size();
    }
    for (const Rank rank : order) {
      if (scheduler.judge_read(rank) == Verdict::answer) scheduler.on_read(rank);
    }
  }
  if (ruled != state.iterations() * std::uint64_t{workers}) throw Error("a scheduler left pushes waiting");
  state.SetItemsProcessed(static_cast<std::int64_t>(ruled));
}

constexpr std::uint32_t racers = 4;
constexpr std::uint64_t race_steps = 400;

bool straggles(std::string_view pattern, std::uint32_t rank, std::uint64_t clock, std::mt19937& random) {
  if (pattern == "fixed") return rank == 0;
  return pattern == "rotating" ? clock % racers == rank : random() % racers == 0;
}

// A step sleeps for 1 ms, and a straggler's for 8. Every push adds 1.
awaitable<void> race(Options options, Consistency consistency, std::string pattern, benchmark::State& state) {
  Worker worker = co_await Worker::join(options);
  const std::vector<TensorSpec> tensors{{"w", {1024}}};
  const Table table = co_await worker.dense("bench", tensors, Add{}, consistency);
  asio::steady_timer pass(co_await asio::this_coro::executor);
  std::mt19937 random(options.rank);
  std::uint64_t staleness = 0;
  const auto start = std::chrono::steady_clock::now();
  while (table.samples() < race_steps) {
    pass.expires_after(straggles(pattern, options.rank, table.clock(), random) ? 8ms : 1ms);
    co_await pass.async_wait(asio::use_awaitable);
    std::ranges::fill(table.gradient(0), 1.0F);
    const StepResult result = co_await table.push_pull(1);
    staleness = std::max(staleness, result.staleness);
  }
  co_await worker.cut();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  const auto steps = static_cast<float>(table.samples());
  if (!consistency.plugin && table.weights(0).back() != steps) throw Error("a push was lost");
  if (staleness > consistency.staleness.value_or(race_steps) + consistency.stretch) throw Error("a bound was broken");
  if (options.rank == 0) state.SetIterationTime(time.count());
  state.counters["steps_per_s"] = steps / time.count();
  state.counters["staleness_max"] = std::max<double>(state.counters["staleness_max"], static_cast<double>(staleness));
  co_await worker.leave();
}

void time_race(benchmark::State& state, const Contender& contender, const std::string& pattern) {
  while (state.KeepRunning()) {
    asio::io_context loop(1);
    Options options{.workers = racers, .secret = Secret::random_text(), .plugins = contender.plugins};
    const auto start_the_rest = [&](const std::string& address) {
      options.coordinator = address;
      asio::co_spawn(loop, run_shard(options), rethrow);
      for (; options.rank < racers; ++options.rank) {
        asio::co_spawn(loop, race(options, contender.consistency, pattern, state), rethrow);
      }
    };
    asio::co_spawn(loop, run_coordinator(options, start_the_rest), rethrow);
    loop.run();
  }
}

}  // namespace

void register_staleness_cases(const std::filesystem::path& plugin, const std::string& plugin_settings) {
  std::vector<Contender> schedulers;
  for (const auto mode : mode_names()) {
    if (const auto consistency = mode_preset(mode, {.staleness = 3}); !consistency.on_ring)
      schedulers.push_back({std::string(mode), consistency});
  }
  std::vector<Contender> bounds{{"bsp", bsp()}, {"1", ssp(1)},   {"2", ssp(2)},
                                {"4", ssp(4)},  {"16", ssp(16)}, {"dssp", mode_preset("dssp", {.staleness = 1})},
                                {"asp", asp()}};
  if (!plugin.empty()) {
    Contender own{"plugin", asp(), {plugin}};
    own.consistency.plugin = Plugin(plugin.filename().string(), plugin_settings);
    (void)make_policy(own.consistency, own.plugins);
    schedulers.push_back(own);
    bounds.push_back(own);
  }
  for (const Contender& contender : schedulers) {
    benchmark::RegisterBenchmark(("scheduler/" + contender.name).c_str(), time_scheduler, contender)->Arg(4)->Arg(1024);
  }
  for (const std::string pattern : {"fixed", "rotating", "random"}) {
    for (const Contender& contender : bounds) {
      benchmark::RegisterBenchmark(fmt::format("staleness/{}/{}", pattern, contender.name).c_str(), time_race,
                                   contender, pattern)
          ->Iterations(1)
          ->UseManualTime()
          ->Unit(benchmark::kMillisecond);
    }
  }
}

}  // namespace paceline::bench
