#pragma once

#include "runtime/partition/partition.hpp"
#include "runtime/wire/peer.hpp"

namespace paceline {

/// Serves one shard's partition of one table, dense or sparse. Methods that are given a worker's message throw Error if
/// that cannot be right.
class ServedTable {
 public:
  ServedTable() = default;
  ServedTable(const ServedTable&) = delete;
  ServedTable& operator=(const ServedTable&) = delete;
  virtual ~ServedTable() = default;

  [[nodiscard]] virtual std::shared_ptr<Partition> partition() const = 0;
  virtual void set_samples(std::uint64_t samples) = 0;
  /// The partition may have lost its backlog.
  virtual void on_export() {}

  /// These two come at a view, in this order.
  virtual void drain() = 0;
  virtual void on_view(const View& view) = 0;

  virtual void attach(Peer& worker, RemoteSpan weights) = 0;
  virtual void on_request(Rank worker, const Header& header, Lease payload) = 0;
  virtual void on_rest(Rank worker) = 0;
  /// The worker has left or is evicted. Whatever it has sent that is not applied yet never will be.
  virtual void on_departure(Rank worker) = 0;

  [[nodiscard]] std::uint64_t bytes_in() const { return bytes_in_; }
  [[nodiscard]] std::uint64_t bytes_out() const { return bytes_out_; }

 protected:
  std::uint64_t bytes_in_ = 0;
  std::uint64_t bytes_out_ = 0;
};

}  // namespace paceline
