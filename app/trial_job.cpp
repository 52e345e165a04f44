#include "app/trial_job.hpp"

#include <future>
#include <thread>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <paceline/servers.hpp>

#include "transport/secret.hpp"

namespace paceline::app {

namespace asio = boost::asio;

void run_trial_job(Transport transport, const std::function<void(blocking::Worker&)>& work, LogSink log,
                   const RdmaSettings& rdma, Encryption encryption) {
  asio::io_context loop;
  Options options{.secret = Secret::random_text(),
                  .transport = transport,
                  .rdma = rdma,
                  .timeouts = {.join = std::chrono::seconds(10)}};
  options.encryption = encryption;
  std::exception_ptr shards_failure;
  std::promise<void> listening;
  auto listens = listening.get_future();
  const auto start_shard = [&](const std::string& address) {
    options.coordinator = address;
    asio::co_spawn(loop, run_shard(options), [&](const std::exception_ptr& failure) { shards_failure = failure; });
    listening.set_value();
  };
  asio::co_spawn(loop, run_coordinator(options, start_shard), [&](const std::exception_ptr& failure) {
    if (options.coordinator.empty()) listening.set_exception(failure);
  });
  std::jthread servers([&] { loop.run(); });
  listens.get();
  Options own = options;
  own.log = std::move(log);
  std::optional<blocking::Worker> worker;
  try {
    worker.emplace(own);
  } catch (const Error&) {  // A shard that fails before it has joined cannot tell the worker why.
    servers.join();
    if (shards_failure) std::rethrow_exception(shards_failure);
    throw;
  }
  work(*worker);
  worker->leave();
}

}  // namespace paceline::app
