#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <paceline/log.hpp>
#include <paceline/rdma.hpp>
#include <paceline/transport.hpp>

namespace paceline {

/// A worker that passes one is evicted, and any other role ends the job. Either way the peer is named.
struct Timeouts {
  /// For all roles to start and find each other.
  std::chrono::milliseconds join = std::chrono::seconds(60);
  /// For any sign of life from a peer. Its event loop gives these, however long its computation takes.
  std::chrono::milliseconds silence = std::chrono::seconds(10);
  /// For a live worker that makes no progress in a step, or while others wait for it.
  std::chrono::milliseconds wait = std::chrono::minutes(10);
};

/// How a role finds its job. One value can serve all roles; each reads what concerns it.
struct Options {
  /// The `rank` of a late worker or shard: one that joins a running job, and is given the next rank that was never
  /// used.
  static constexpr std::uint32_t next_rank = ~std::uint32_t{0};

  /// "HOST:PORT" of the coordinator. The coordinator itself listens there: by default on a free port of loopback.
  std::string coordinator;
  /// Among the workers, or among the shards.
  std::uint32_t rank = 0;
  /// The job's size, which the coordinator tells the others.
  std::uint32_t workers = 1;
  /// The job fails when an eviction leaves fewer workers than this.
  std::uint32_t min_workers = 1;
  std::uint32_t shards = 1;  ///< May be 0 if every table is on a ring.
  /// Copies of each partition: 1 or 2. With 0 it is 2 whenever at least two processes have shards.
  std::uint32_t replicas = 0;
  /// The event loops of each shard, up to 16, each with a thread and its own share of the chunks.
  std::uint32_t shard_threads = 1;
  /// Roles with different names never join each other.
  std::string job;
  /// What every peer must prove that it knows, of at least 16 bytes. By default $PACELINE_SECRET, or else the file
  /// ~/.paceline/secret, which is made on first use.
  std::string secret;

  Transport transport = Transport::automatic;
  Encryption encryption = Encryption::automatic;
  RdmaSettings rdma;
  /// Where a shard, or a worker of a ring, listens: by default a free port of its address on the route to the
  /// coordinator.
  std::string address;
  /// "HOST" or "HOST:PORT" by which the others reach this process, if that is not where it listens. By default
  /// $PACELINE_ADVERTISE. Its listeners then take the ports from PORT up, or from that of `address` if it has one.
  std::string advertise;
  /// The most that a chunk holds, from 4 KiB to 64 MiB. All workers must agree, as on `window`.
  std::size_t chunk_bytes = std::size_t{256} << 10;
  /// How many chunks of a table may be on their way from a worker to a shard, up to 32. 0 suits it to the network.
  std::uint32_t window = 0;

  /// Whether a cut gives this worker every worker's state, which costs traffic as their number squared. Without it
  /// those are empty, and Worker::reduce() still has them all.
  bool gathers_states = true;

  Timeouts timeouts;
  LogSink log;
  /// Where this role writes its event log, and the coordinator report.html at the job's end; nowhere if empty. All
  /// roles give the same folder. If it holds an earlier job, this one counts as its resumption.
  std::filesystem::path run_folder;
  /// Whether the log has each chunk and update too, and the coordinator writes trace.json.
  bool trace = false;
  /// "HOST:PORT" at which the coordinator serves a page for Prometheus, to anyone; nowhere if empty.
  std::string metrics;
  /// A file in which the coordinator, wherever it comes to run, lists the job's processes. It then writes no report.
  std::filesystem::path process_list;
  /// If a worker has this, it may be asked to pass the options that it is given to run_shard(), when too few shards are
  /// left for backups. That shard must run until the job ends.
  std::function<void(const Options&)> start_shard;
  /// Told, on the role's loop, the address of each coordinator that follows the first.
  std::function<void(const std::string&)> on_new_coordinator;
  /// The libraries that a shard may load a Policy from.
  std::vector<std::filesystem::path> plugins;
};

}  // namespace paceline
