// One role of a job on the public API, for tests that watch real processes from outside.
//
//   probe TRANSPORT servers WORKERS SHARDS                   prints its address
//   probe TRANSPORT stamps ADDRESS RANK WORKERS BOUND STEPS  prints what each read holds
//   probe TRANSPORT traffic ADDRESS CHUNK_BYTES CHUNKS STEPS

#include <random>
#include <thread>

#include <boost/asio/io_context.hpp>
#include <fmt/format.h>
#include <paceline/paceline.hpp>

namespace {

namespace asio = boost::asio;
using namespace paceline;

void rethrow(const std::exception_ptr& failure) {
  if (failure) std::rethrow_exception(failure);
}

void serve(Options options) {
  asio::io_context loop;
  const auto start_shards = [&](const std::string& address) {
    options.coordinator = address;
    for (; options.rank < options.shards; ++options.rank) asio::co_spawn(loop, run_shard(options), rethrow);
    fmt::print("{}\n", address);
    std::fflush(stdout);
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

void make_traffic(Options options, std::size_t chunk_bytes, std::size_t chunks, std::size_t steps) {
  options.chunk_bytes = std::max<std::size_t>(chunk_bytes, 4096);
  blocking::Worker worker(options);
  auto table = worker.dense("traffic", {{"a", {chunks * chunk_bytes / sizeof(float)}}}, Add{}, asp());
  table.gradient(0).back() = 1;
  while (table.clock() < steps) {
    auto step = table.begin(1);
    step.ready(0);
    step.finish();
  }
  fmt::print("{}\n", table.weights(0).back());
  worker.leave();
}

}  // namespace

int main(int count, char** values) try {
  const std::vector<std::string> words(values + 1, values + count);
  const auto number = [&](std::size_t at) { return static_cast<std::uint32_t>(std::stoul(words.at(at))); };
  Options options;
  options.timeouts.silence = std::chrono::minutes(1);  // Valgrind is slow.
  for (const auto transport : {Transport::tcp, Transport::shm, Transport::rdma}) {
    if (words.at(0) == to_string(transport)) options.transport = transport;
  }
  if (words.at(1) == "servers") {
    options.workers = number(2);
    options.shards = number(3);
    serve(options);
    return 0;
  }
  options.coordinator = words.at(2);
  if (words[1] == "stamps") {
    options.rank = number(3);
    options.workers = number(4);
    push_stamps(options, number(5), number(6));
  } else {
    make_traffic(options, number(3), number(4), number(5));
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "probe: %s\n", error.what());
  return 1;
}
