#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>

#include <paceline/log.hpp>
#include <paceline/transport.hpp>

namespace paceline {

/// Passing one ends the job, with an error that names the peer.
struct Timeouts {
  /// For all roles to start and find each other.
  std::chrono::milliseconds join = std::chrono::seconds(60);
  /// For any sign of life from a peer. Its event loop gives these, however long its computation takes.
  std::chrono::milliseconds silence = std::chrono::seconds(10);
  /// For a live worker that others wait for.
  std::chrono::milliseconds wait = std::chrono::minutes(10);
};

/// How a role finds its job. One value can serve all roles; each reads what concerns it.
struct Options {
  /// "HOST:PORT" of the coordinator. The coordinator itself listens there: by default on a free port of loopback.
  std::string coordinator;
  /// Among the workers, or among the shards.
  std::uint32_t rank = 0;
  /// The job's size, which the coordinator tells the others.
  std::uint32_t workers = 1;
  std::uint32_t shards = 1;  ///< May be 0 if every table is on a ring.
  /// The event loops of each shard, up to 16, each with a thread and its own share of the chunks.
  std::uint32_t shard_threads = 1;
  /// Roles with different names never join each other.
  std::string job;

  Transport transport = Transport::automatic;
  /// Where a shard, or a worker of a ring, listens: by default a free port of its address on the route to the
  /// coordinator.
  std::string address;
  /// The most that a chunk holds, from 4 KiB to 64 MiB. All workers must agree, as on `window`.
  std::size_t chunk_bytes = std::size_t{256} << 10;
  /// How many chunks of a table may be on their way from a worker to a shard, up to 32. 0 suits it to the network.
  std::uint32_t window = 0;

  Timeouts timeouts;
  LogSink log;
  /// Where this role writes its event log; nowhere if empty.
  std::filesystem::path event_log;
};

}  // namespace paceline
