#pragma once

#include "runtime/partition/partition.hpp"
#include "runtime/server/backup_writer.hpp"
#include "runtime/server/captures.hpp"

namespace paceline {

/// One copy of one partition of one table, dense or sparse. It starts as a backup, which only follows its primary's
/// records, and serves workers once it has taken over. Methods that are given a peer's message throw Error if that
/// cannot be right.
class ServedTable {
 public:
  ServedTable() = default;
  ServedTable(const ServedTable&) = delete;
  ServedTable& operator=(const ServedTable&) = delete;
  virtual ~ServedTable() = default;

  [[nodiscard]] virtual std::shared_ptr<Partition> partition() const = 0;
  virtual void set_samples(std::uint64_t samples) = 0;

  /// These two come at a view, in this order.
  virtual void drain(const View& next) = 0;
  virtual void on_view(const View& view) = 0;

  // As a backup.
  virtual void expect_records(Peer& /*primary*/) {}
  virtual void follow(const Record::Body& record) = 0;
  virtual void follow(std::span<const std::byte> update) = 0;
  virtual void take_over() = 0;
  /// Empty unless it has what is asked for.
  [[nodiscard]] virtual std::span<const float> read(Rank /*worker*/, const BackupRead& /*wanted*/) const { return {}; }

  // As a primary.
  virtual void attach(Peer& worker, RemoteSpan weights) = 0;
  virtual void on_request(Rank worker, const Header& header, Lease payload) = 0;
  virtual void on_rest(Rank worker) = 0;
  /// Whatever the worker has sent that is not applied yet never will be. The others still wait for it, since the
  /// coordinator may find that this shard is the one at fault.
  virtual void on_link_lost(Rank worker) = 0;
  /// The worker has left or is evicted.
  virtual void on_departure(Rank worker) = 0;
  /// The backup has more records, or an export has been read.
  virtual void on_progress() = 0;
  /// For a new backup. Each call of copy_more() appends a piece, until it returns false.
  virtual void begin_copy() = 0;
  virtual bool copy_more() = 0;
  [[nodiscard]] virtual Captures& captures() = 0;

  [[nodiscard]] std::uint64_t bytes_in() const { return bytes_in_; }
  [[nodiscard]] std::uint64_t bytes_out() const { return bytes_out_; }

 protected:
  std::uint64_t bytes_in_ = 0;
  std::uint64_t bytes_out_ = 0;
};

}  // namespace paceline
