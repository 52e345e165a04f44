#pragma once

#include "runtime/client/declared_table.hpp"
#include "runtime/client/row_cache.hpp"
#include "runtime/partition/row_format.hpp"
#include "runtime/wire/row_channel.hpp"

namespace paceline {

/// A worker's side of a sparse table: its cache, the push of its clock, and the one operation that it has under way.
/// SparseTable describes the calls; rows are bytes here, so that one class serves floats and integers.
class WorkerRows final : public DeclaredTable {
 public:
  WorkerRows(WorkerRole& role, std::size_t index, TableSpec spec, std::uint64_t cache_bytes);

  [[nodiscard]] const RowFormat& format() const { return format_; }
  /// Makes the lanes that it lacks.
  void open();
  void close();

  awaitable<void> read(std::span<const RowKey> keys, std::span<std::byte> rows, std::optional<std::uint32_t> staleness);
  void inc(RowKey key, std::size_t element, const void* value);
  void inc(std::span<const RowKey> keys, std::span<const std::byte> rows);
  /// `rate` is a factor on the rule's learning rate, for this push.
  awaitable<ClockResult> end_clock(std::uint64_t samples, float rate = 1);
  /// On all shards, as of their last answers.
  [[nodiscard]] std::uint64_t rows_stored() const;

  /// Learns the table's samples, which may have fallen.
  awaitable<void> catch_up();

  void set_clock(Clock clock) override;
  void on_message(Peer& peer, const Header& header, Lease lease) override;
  void on_shard_lost(std::uint32_t owner, bool may_still_write) override;
  void on_shard_linked(std::uint32_t owner) override;
  [[nodiscard]] Activity activity() const override { return busy_ ? Activity::waiting : Activity::between_steps; }

 private:
  using Kind = RowMessage::Kind;

  /// One shard's part of the operation.
  struct Leg {
    std::unique_ptr<RowChannel> channel;  // Null during a failover.
    std::vector<std::size_t> places;      // In the batch, or in the push.
    std::size_t sent = 0;
    std::size_t answered = 0;
    std::uint32_t rows_stored = 0;
    bool is_sending = false;
    bool is_open = false;
    bool is_resent = false;
  };

  void require_batch(std::size_t keys, std::size_t bytes) const;
  void require_room(std::span<const RowKey> keys) const;
  [[nodiscard]] std::size_t rows_per_piece() const { return format_.window.slot_bytes / push_.record_bytes(); }
  void begin(Kind kind);
  void assign(RowKey key, std::size_t place) { legs_[shard_of(key, legs_.size())].places.push_back(place); }
  /// With `to_all`, even a shard that has no rows in it is sent a piece.
  awaitable<void> exchange(bool to_all);
  [[nodiscard]] std::optional<RowChannel::Piece> write_piece(Leg& leg, float* buffer);
  void take_rows(Leg& leg, Clock stamp, std::span<const std::byte> rows);
  void age_cache();

  RowFormat format_;
  RowCache cache_;  // Without the push of this clock.
  Records push_;
  std::vector<Leg> legs_;
  std::vector<std::unique_ptr<RowChannel>> closed_;  // Until they are idle.

  RowMessage request_;
  std::span<const RowKey> keys_;
  std::span<std::byte> rows_;
  std::size_t open_legs_ = 0;
  bool progressed_ = false;
  std::uint64_t rows_without_room_ = 0;
  std::string full_shard_;

  ClockResult result_;
  std::chrono::microseconds began_{};
  std::chrono::microseconds waited_{};
};

}  // namespace paceline
