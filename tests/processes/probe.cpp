// One role of a job on the public API, for tests that watch real processes from outside. PROBE_SILENCE_S and
// PROBE_JOIN_S set those timeouts, and PROBE_LOG prints the log.
//
//   probe TRANSPORT servers WORKERS SHARDS                   prints its address
//   probe TRANSPORT stamps ADDRESS RANK WORKERS BOUND STEPS  prints what each read holds
//   probe TRANSPORT rows ADDRESS RANK WORKERS BOUND STEPS    the same for a sparse table, and then the cache's hits
//   probe TRANSPORT traffic ADDRESS CHUNK_BYTES CHUNKS STEPS
//   probe TRANSPORT bursts ADDRESS CHUNK_BYTES CHUNKS STEPS  the same, and again for each line of its input
//   probe TRANSPORT rounds ADDRESS RANK WORKERS MODE STEPS   of 256 bytes, from a coroutine, by bsp or allreduce
//   probe TRANSPORT abandon|blocked|fork ADDRESS             see each below
//   probe TRANSPORT flood ADDRESS                            1,000 small pushes at once, for each line of its input
//   probe TRANSPORT plugged ADDRESS NAME                     one push under that plugin; prints the weight
//   probe TRANSPORT keep ADDRESS FLOATS FILE                 pushes, pulls, saves and restores; prints the checksums

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <random>
#include <thread>

#include <boost/asio/io_context.hpp>
#include <fmt/ranges.h>
#include <paceline/paceline.hpp>

namespace {

namespace asio = boost::asio;
using namespace paceline;

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

void say(const auto& word) {
  fmt::print("{}\n", word);
  std::fflush(stdout);
}

void serve(Options options) {
  asio::io_context loop;
  const auto start_shards = [&](const std::string& address) {
    options.coordinator = address;
    for (; options.rank < options.shards; ++options.rank) asio::co_spawn(loop, run_shard(options), rethrow);
    say(address);
  };
  asio::co_spawn(loop, run_coordinator(options, start_shards), rethrow);
  loop.run();
}

// The update at clock c adds 1 to element [rank][c] of each tensor. Worker 0 is slow.
void push_stamps(Options options, std::uint32_t bound, std::size_t steps) {
  options.chunk_bytes = 4096;
  blocking::Worker worker(options);
  auto table = worker.dense("stamps", {{"a", {1024}}, {"b", {1024}}, {"c", {1024}}}, Add{}, ssp(bound));
  std::mt19937 random(options.rank);
  while (table.clock() < steps) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (options.rank == 0 ? 20000 : 2000)));
    for (std::size_t tensor = 0; tensor < 3; ++tensor) {
      std::ranges::fill(table.gradient(tensor), 0.0F);
      table.gradient(tensor)[options.rank * steps + table.clock()] = 1;
    }
    table.push_pull(1);
    for (std::size_t tensor = 0; tensor < 3; ++tensor) {
      fmt::print("{} {}\n", table.clock(), fmt::join(table.weights(tensor).first(options.workers * steps), " "));
    }
  }
  worker.leave();
}

// The same with rows, of which the cache has room for two.
void push_stamps_to_rows(const Options& options, std::uint32_t bound, std::size_t steps) {
  blocking::Worker worker(options);
  const auto width = options.workers * steps;
  auto table =
      worker.sparse<std::int32_t>("stamps", {.width = width, .cache_bytes = 2 * (4 * width + 60)}, Add{}, ssp(bound));
  std::mt19937 random(options.rank);
  std::uint64_t hits = 0;
  while (table.clocks() < steps) {
    for (int read = 0; read < 3; ++read) {
      std::this_thread::sleep_for(std::chrono::microseconds(random() % (options.rank == 0 ? 7000 : 700)));
      fmt::print("{} {}\n", table.clocks(), fmt::join(table.read_row(random() % 3), " "));
    }
    for (RowKey key = 0; key < 3; ++key) table.inc(key, options.rank * steps + table.clocks(), 1);
    hits += table.clock().rows_cached;
  }
  fmt::print(stderr, "{}\n", hits);
  worker.leave();
}

void make_traffic(Options options, std::size_t chunk_bytes, std::size_t chunks, std::size_t steps, bool repeats) {
  options.chunk_bytes = std::max<std::size_t>(chunk_bytes, 4096);
  blocking::Worker worker(options);
  auto table = worker.dense("traffic", {{"a", {chunks * chunk_bytes / sizeof(float)}}}, Add{}, asp());
  table.gradient(0).back() = 1;
  std::string line;
  do {
    for (const auto end = table.clock() + steps; table.clock() < end;) {
      auto step = table.begin(1);
      step.ready(0);
      step.finish();
    }
    say(table.weights(0).back());
  } while (repeats && std::getline(std::cin, line));
  worker.leave();
}

asio::awaitable<void> make_rounds(Options options, Consistency consistency, std::size_t steps) {
  Worker worker = co_await Worker::join(options);
  const std::vector<TensorSpec> tensors{{"a", {64}}};
  const Table table = co_await worker.dense("t", tensors, Add{}, consistency);
  table.gradient(0).back() = 1;
  while (table.clock() < steps) co_await table.push_pull(1);
  say(table.weights(0).back());
  co_await worker.leave();
}

// Exits without leaving, and without running its destructors.
void abandon(const Options& options) {
  blocking::Worker worker(options);
  worker.dense("t", {{"a", {1}}}, Add{}, bsp()).push(1);
  std::_Exit(0);
}

// As rank 0, waits in a pull for rank 1, which is a thread that never steps.
void block_in_a_pull(Options options) {
  std::thread([options]() mutable {
    options.rank = 1;
    blocking::Worker idler(options);
    (void)idler.dense("t", {{"a", {1}}}, Add{}, ssp(1));
    ::pause();
  }).detach();
  blocking::Worker worker(options);
  auto table = worker.dense("t", {{"a", {1}}}, Add{}, ssp(1));
  table.push(1);
  table.push(1);
  say("pulling");
  table.pull();
}

// Each child drops its copy of the worker and exits, as a data loader's does.
void fork_in_each_step(const Options& options) {
  blocking::Worker worker(options);
  auto table = worker.dense("t", {{"a", {100'000}}}, Add{}, bsp());
  for (int step = 1; step <= 5; ++step) {
    const pid_t child = ::fork();
    if (child == 0) return;
    std::ranges::fill(table.gradient(0), static_cast<float>(step));
    table.push_pull(1);
    int status = 0;
    if (::waitpid(child, &status, 0) != child || status != 0) throw std::runtime_error("a child failed");
    table.push_pull(1);
  }
  const auto [least, most] = std::ranges::minmax(table.weights(0));
  say(fmt::format("{} {}", least, most));
  worker.leave();
}

void flood(Options options) {
  options.chunk_bytes = 4096;
  blocking::Worker worker(options);
  auto table = worker.dense("t", {{"a", {1000, 1024}}}, Add{}, asp());
  std::ranges::fill(table.gradient(0), 1.0F);
  for (std::string line; std::getline(std::cin, line);) {
    table.push_pull(1);
    say(std::ranges::min(table.weights(0)));
  }
  worker.leave();
}

void push_under_a_plugin(const Options& options, const std::string& name) {
  Consistency consistency = asp();
  consistency.plugin = Plugin(name);
  blocking::Worker worker(options);
  auto table = worker.dense("t", {{"a", {1}}}, Add{}, consistency);
  table.gradient(0)[0] = 1;
  table.push_pull(1);
  say(table.weights(0)[0]);
  worker.leave();
}

// It depends on where each value lies.
std::uint64_t checksum(std::span<const float> values) {
  std::uint64_t sum = 0;
  for (const float value : values) sum = sum * 1'000'003 + static_cast<std::uint64_t>(value);
  return sum;
}

void keep(const Options& options, std::size_t floats, const std::string& file) {
  blocking::Worker worker(options);
  auto table = worker.dense("t", {{"a", {floats}}}, Add{}, bsp());
  const auto gradient = table.gradient(0);
  for (std::size_t at = 0; at < floats; ++at) gradient[at] = static_cast<float>(1 + at % 65521);
  say(checksum(gradient));
  table.push(1);
  table.pull();
  say(checksum(table.weights(0)));
  write_checkpoint(file, worker.snapshot());
  table.push_pull(1);
  worker.load(read_checkpoint(file));
  say(checksum(table.weights(0)));
  worker.leave();
}

}  // namespace

int main(int count, char** values) try {
  const std::vector<std::string> words(values + 1, values + count);
  const auto number = [&](std::size_t at) { return static_cast<std::uint32_t>(std::stoul(words.at(at))); };
  Options options;
  if (const char* seconds = std::getenv("PROBE_SILENCE_S"))
    options.timeouts.silence = std::chrono::seconds(std::stoi(seconds));
  if (const char* seconds = std::getenv("PROBE_JOIN_S"))
    options.timeouts.join = std::chrono::seconds(std::stoi(seconds));
  if (std::getenv("PROBE_LOG") != nullptr)
    options.log = [](Severity, std::string_view line) { fmt::print(stderr, "{}\n", line); };
  options.transport = transport_called(words.at(0));
  if (words.at(1) == "servers") {
    options.workers = number(2);
    options.shards = number(3);
    serve(options);
    return 0;
  }
  options.coordinator = words.at(2);
  if (words[1] == "stamps" || words[1] == "rows") {
    options.rank = number(3);
    options.workers = number(4);
    words[1] == "rows" ? push_stamps_to_rows(options, number(5), number(6))
                       : push_stamps(options, number(5), number(6));
  }
  if (words[1] == "rounds") {
    options.rank = number(3);
    options.workers = number(4);
    asio::io_context loop(1);
    asio::co_spawn(loop, make_rounds(options, words.at(5) == "bsp" ? bsp() : allreduce(), number(6)), rethrow);
    loop.run();
  }
  if (words[1] == "traffic" || words[1] == "bursts")
    make_traffic(options, number(3), number(4), number(5), words[1] == "bursts");
  if (words[1] == "abandon") abandon(options);
  if (words[1] == "blocked") block_in_a_pull(options);
  if (words[1] == "fork") fork_in_each_step(options);
  if (words[1] == "flood") flood(options);
  if (words[1] == "plugged") push_under_a_plugin(options, words.at(3));
  if (words[1] == "keep") keep(options, number(3), words.at(4));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "probe: %s\n", error.what());
  return 1;
}
