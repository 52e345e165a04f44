// A shard with several cores is several shard roles, each with its own loop, links and chunks. They share nothing, so
// the data path still needs no lock.

#include <thread>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/post.hpp>

#include "runtime/server/shard.hpp"

namespace paceline {
namespace {

namespace asio = boost::asio;

// First loop only.
struct Outcome {
  explicit Outcome(asio::io_context& loop) : changed(loop) {}

  // A thread that fails before it has joined can tell nobody, so the first speaks for it. Later, all go with it.
  void on_end(const std::exception_ptr& error, bool has_joined) {
    --running;
    changed.notify();
    if (!error) return;
    if (!failure) failure = error;
    try {
      std::rethrow_exception(error);
    } catch (const std::exception& cause) {
      const auto* ours = dynamic_cast<const Error*>(&cause);
      const Error shared(cause.what(), Error::Kind::running, ours ? ours->outcome() : Error::Outcome::failed);
      if (const auto role = first.lock()) has_joined ? role->drop_out(shared) : role->abort(shared);
    }
  }

  std::weak_ptr<Role> first;
  Signal changed;
  std::size_t running = 0;
  std::exception_ptr failure;
};

// As in run_on(), this thread keeps no share in the exception.
awaitable<void> run_here(Options options, asio::io_context& first_loop, std::shared_ptr<Outcome> outcome) {
  std::exception_ptr failure;
  bool has_joined = false;
  const OnListening note = [&](const std::string& /*address*/) { has_joined = true; };
  try {
    const Environment environment = co_await host_environment(options);
    co_await run_shard(environment, options, note);
  } catch (...) {
    failure = std::current_exception();
  }
  asio::post(first_loop, [outcome = std::move(outcome), failure = std::move(failure), has_joined] {
    outcome->on_end(failure, has_joined);
  });
}

class FurtherThread {
 public:
  FurtherThread(asio::io_context& first_loop, Options options, std::uint32_t thread, std::shared_ptr<Outcome> outcome) {
    options.rank += thread;
    options.address = Advertising(options).beside(options.address);
    if (options.log) {
      options.log = [&first_loop, log = options.log](Severity severity, std::string_view line) {
        asio::post(first_loop, [log, severity, text = std::string(line)] { log(severity, text); });
      };
    }
    ++outcome->running;
    asio::co_spawn(loop_, run_here(options, first_loop, std::move(outcome)), asio::detached);
    thread_ = std::thread([this] { loop_.run(); });
  }
  FurtherThread(const FurtherThread&) = delete;
  FurtherThread& operator=(const FurtherThread&) = delete;
  ~FurtherThread() {
    loop_.stop();
    thread_.join();
  }

 private:
  asio::io_context loop_{1};
  std::thread thread_;
};

}  // namespace

awaitable<void> run_shard(Options options, OnListening on_listening) {
  const Environment environment = co_await host_environment(options);
  if (options.rank == Options::next_rank) {
    options.shard_threads = 1;
    co_return co_await run_shard(environment, options, on_listening);
  }
  if (options.rank >= max_shards) throw input_error("a shard's rank is below {}", max_shards);
  options.rank *= options.shard_threads;
  const auto outcome = std::make_shared<Outcome>(environment.loop);
  std::list<FurtherThread> threads;
  // The others start once the first has shown that the options are sound.
  const OnListening start_the_rest = [&](const std::string& address) {
    for (std::uint32_t thread = 1; thread < options.shard_threads; ++thread) {
      threads.emplace_back(environment.loop, options, thread, outcome);
    }
    if (on_listening) on_listening(address);
  };
  co_await run_shard(environment, options, start_the_rest, &outcome->first);
  while (outcome->running > 0) co_await outcome->changed.wait();
  if (outcome->failure) std::rethrow_exception(outcome->failure);
}

}  // namespace paceline
