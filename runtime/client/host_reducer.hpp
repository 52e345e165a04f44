#pragma once

#include <boost/circular_buffer.hpp>

#include "runtime/client/worker_table.hpp"
#include "runtime/collective/host_peers.hpp"
#include "runtime/control/router.hpp"
#include "runtime/partition/updater.hpp"

namespace paceline {

/// Has one copy of a round leave the host, for a table that takes means in rounds.
///
/// Each chunk has a *carrier* among the host's workers. The others lend it their gradients, and push only their
/// clocks. It pushes the sum of all, or else just its own, and lends them the result. A shard drops a round in which a
/// carrier has not brought the sum, and says so to every worker. All must then make the whole step again.
class HostReducer {
 public:
  /// The route's side.
  class Shards {
   public:
    virtual void request(std::uint32_t chunk, const ChunkRequest& message, LocalSpan gradient) = 0;

   protected:
    ~Shards() = default;
  };

  HostReducer(WorkerTable& table, HostPeers& peers, Router& router) : table_(table), peers_(peers), router_(router) {}

  [[nodiscard]] static bool suits(const Plan& plan);

  /// After HostPeers::begin_epoch().
  void begin_epoch();
  /// Returns whether the operation goes through here. If so, `shards` must live until it is over.
  [[nodiscard]] bool begin(Shards& shards);
  void on_ready(std::uint32_t chunk, std::uint64_t used);
  /// `weights` is where the shard's answer lies, if it has brought any.
  void on_reply(std::uint32_t chunk, const WorkerTable::Outcome& outcome, std::span<const std::byte> weights);
  void on_message(Peer& peer, const Header& header, Lease lease);
  void on_broken();
  /// Of a chunk that this worker carries, until the shard has answered.
  [[nodiscard]] LocalSpan sum_of(std::uint32_t chunk) const;

 private:
  struct Message {
    Epoch epoch;
    ChunkId chunk;
    Clock clock;
    std::uint64_t samples = 0;
    std::uint64_t used = 0;
    std::uint64_t is_result = 0;
  };
  struct Part {
    Message message;
    Lease gradient;
  };
  struct ChunkState {
    enum class Way : std::uint8_t { single, lent, summed };

    Way way = Way::single;
    bool has_result = false;
    std::uint64_t used = 0;
    std::optional<Identity> near_backup;  // Which has the result anyway, so that need not cross the network twice.
    std::optional<WorkerTable::Outcome> outcome;  // Of a lent one, while its result is awaited.
    std::vector<WorkerTable::Transfer> transfers;
  };

  [[nodiscard]] Rank carrier_of(std::uint32_t chunk) const { return peers_.members()[chunk % peers_.members().size()]; }
  [[nodiscard]] std::uint32_t partition_of(std::uint32_t chunk) const {
    return router_.partitions().first + table_.layout().chunks[chunk].owner;
  }
  [[nodiscard]] Message message_for(std::uint32_t chunk) const;
  void push_in_order();
  [[nodiscard]] bool push_sum(std::uint32_t chunk, ChunkRequest request);
  awaitable<void> read_from_backup(std::uint32_t chunk, Identity shard, WorkerTable::Outcome outcome);
  void pull(std::uint32_t chunk);
  void share(std::uint32_t chunk, std::span<const std::byte> weights);
  void take_result(const Message& message, std::span<const std::byte> weights);
  void conclude(std::uint32_t chunk);

  WorkerTable& table_;
  HostPeers& peers_;
  Router& router_;
  Shards* shards_ = nullptr;
  std::vector<std::weak_ptr<Peer>> with_inbox_;

  std::vector<ChunkState> states_;
  std::shared_ptr<Arena> sums_;  // A slot for each chunk that this worker carries: first its sum, then its result.
  std::size_t slot_bytes_ = 0;
  boost::circular_buffer<std::uint32_t> unsent_;
  std::map<Rank, boost::circular_buffer<Part>> parts_;  // Each worker lends them in the order of pushing.
  std::vector<Contribution> contributions_;
  std::vector<kernels::Term> terms_;
};

}  // namespace paceline
