#pragma once

#include <memory>

#include "runtime/wire/role.hpp"

namespace paceline {

class WorkerTable;

/// How a table's chunks travel: to shards, or among the workers. It carries out the table's operation, and calls
/// WorkerTable::chunk_done once for each chunk.
class Route {
 public:
  virtual ~Route() = default;

  /// Sets up its lanes, at a cut.
  virtual awaitable<void> open() = 0;
  /// An operation starts; WorkerTable::request describes it.
  virtual void begin() = 0;
  /// The chunk's gradient is written. Chunks come in one order on all workers, which on a ring is the layout's.
  /// `used` has a bit for each segment.
  virtual void on_ready(std::uint32_t chunk, std::uint64_t used) = 0;
  /// Throws Error if the message cannot be right.
  virtual void on_message(Peer& peer, const Header& header, Lease lease) = 0;
  /// The ring is broken, and no further message will be passed on: gives back what it holds.
  virtual void abandon() {}
  /// See Router::Hooks.
  virtual void on_shard_lost(std::uint32_t /*owner*/, bool /*may_still_write*/) {}
  virtual void on_shard_linked(std::uint32_t /*owner*/) {}

  /// Chunks that a new primary has put elsewhere, since the last one may yet write to the weights.
  struct Landed {
    std::shared_ptr<Arena> arena;
    std::vector<std::uint32_t> chunks;
  };

  /// Unless this is null, the table must be opened again when the operation is over, and given those chunks.
  [[nodiscard]] virtual const std::vector<Landed>* must_reopen() const { return nullptr; }

  /// The worker that may be in the middle of a put into the weights.
  [[nodiscard]] virtual std::optional<Rank> writer() const { return std::nullopt; }
  /// Who it is that an unfinished operation waits for.
  [[nodiscard]] virtual std::string awaited() const = 0;
};

[[nodiscard]] std::unique_ptr<Route> make_shard_route(WorkerTable& table);
/// Sends the least: each chunk is summed on its way round to its owner, and the result goes round again.
[[nodiscard]] std::unique_ptr<Route> make_ring_route(WorkerTable& table);
/// Waits the least, for a table of one small chunk: pairs swap their sums, log2 P times, and all run the rule.
[[nodiscard]] std::unique_ptr<Route> make_butterfly_route(WorkerTable& table);

}  // namespace paceline
