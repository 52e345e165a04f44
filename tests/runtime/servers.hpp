#pragma once

#include <future>
#include <thread>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <paceline/servers.hpp>

#include "tests/support/expect_error.hpp"

namespace paceline::test {

/// A coordinator and its shards, on a thread of their own.
class Servers {
 public:
  explicit Servers(Options wanted) : options(std::move(wanted)) {
    options.secret = "the secret of the tests";
    std::promise<void> listening;
    const auto note_failure = [this](const std::exception_ptr& failure) {
      if (failure) failure_ = error_of([&] { std::rethrow_exception(failure); });
    };
    const auto start_shards = [&, note_failure](const std::string& address) {
      options.coordinator = address;
      for (Options shard = options; shard.rank < options.shards; ++shard.rank) {
        boost::asio::co_spawn(loop_, run_shard(shard), note_failure);
      }
      listening.set_value();
    };
    auto ready = listening.get_future();
    boost::asio::co_spawn(loop_, run_coordinator(options, start_shards), note_failure);
    thread_ = std::jthread([this] { loop_.run(); });
    ready.wait();
  }

  std::string failure() {
    thread_.join();
    return failure_;
  }

  Options options;

 private:
  boost::asio::io_context loop_;
  std::string failure_;
  std::jthread thread_;
};

}  // namespace paceline::test
