#include "app/trial_job.hpp"

#include <future>
#include <thread>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>
#include <paceline/servers.hpp>

#include "transport/secret.hpp"

namespace paceline::app {

namespace asio = boost::asio;

// The worker hears of every failure but the coordinator's to listen.
void run_trial_job(Transport transport, const std::function<void(blocking::Worker&)>& work, LogSink log) {
  asio::io_context loop;
  Options options{
      .secret = Secret::random_text(), .transport = transport, .timeouts = {.join = std::chrono::seconds(10)}};
  std::promise<void> listening;
  auto listens = listening.get_future();
  const auto start_shard = [&](const std::string& address) {
    options.coordinator = address;
    asio::co_spawn(loop, run_shard(options), asio::detached);
    listening.set_value();
  };
  asio::co_spawn(loop, run_coordinator(options, start_shard), [&](const std::exception_ptr& failure) {
    if (options.coordinator.empty()) listening.set_exception(failure);
  });
  const std::jthread servers([&] { loop.run(); });
  listens.get();
  Options own = options;
  own.log = std::move(log);
  blocking::Worker worker(own);
  work(worker);
  worker.leave();
}

}  // namespace paceline::app
