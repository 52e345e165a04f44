#pragma once

#include <functional>
#include <string>

#include <boost/asio/awaitable.hpp>
#include <paceline/options.hpp>

namespace paceline {

/// Told a role's "HOST:PORT" once it listens.
using OnListening = std::function<void(const std::string& address)>;

// Each runs on the calling coroutine's io_context until the last worker has left, and throws Error if the job fails.
// A job has one coordinator and `Options::shards` shards. Roles may start in any order. With an
// Options::run_folder, the coordinator ends by writing the report, and blocks its loop for that.

[[nodiscard]] boost::asio::awaitable<void> run_coordinator(Options options, OnListening on_listening = {});
[[nodiscard]] boost::asio::awaitable<void> run_shard(Options options, OnListening on_listening = {});

}  // namespace paceline
