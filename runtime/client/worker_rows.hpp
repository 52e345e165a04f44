#pragma once

#include "runtime/client/declared_table.hpp"
#include "runtime/client/row_cache.hpp"
#include "runtime/client/row_requests.hpp"

namespace paceline {

/// A worker's side of a sparse table: its cache, its prefetched rows, and the push of its clock. SparseTable describes
/// the calls; rows are bytes here, so that one class serves floats and integers.
class WorkerRows final : public DeclaredTable {
 public:
  WorkerRows(WorkerRole& role, std::size_t index, TableSpec spec, std::uint64_t cache_bytes);

  [[nodiscard]] const RowFormat& format() const { return format_; }
  /// Makes the lanes that it lacks.
  void open();
  void close();

  awaitable<void> read(std::span<const RowKey> keys, std::span<std::byte> rows, std::optional<std::uint32_t> staleness);
  void prefetch(std::span<const RowKey> keys, ForClock clock);
  void inc(RowKey key, std::size_t element, const void* value);
  void inc(std::span<const RowKey> keys, std::span<const std::byte> rows);
  awaitable<ClockResult> end_clock(std::uint64_t samples);
  /// end_clock() in two halves, so that several tables share a round trip. `rate` is a factor on the rule's learning
  /// rate, for this push.
  void begin_push(std::uint64_t samples, float rate);
  awaitable<ClockResult> finish_push();
  /// On all shards, as of their last answers.
  [[nodiscard]] std::uint64_t rows_stored() const { return requests_.rows_stored(); }

  /// Learns the table's samples, which may have fallen.
  awaitable<void> catch_up();
  /// A shard must owe this worker nothing when it goes to a cut. No prefetch waits for another worker.
  awaitable<void> finish_prefetches();

  void set_clock(Clock clock) override;
  void on_message(Peer& peer, const Header& header, Lease lease) override;
  void on_shard_lost(std::uint32_t owner, bool may_still_write) override;
  void on_shard_linked(std::uint32_t owner) override;
  [[nodiscard]] Activity activity() const override { return is_waiting_ ? Activity::waiting : Activity::between_steps; }

 private:
  using Kind = RowMessage::Kind;
  using Ticket = RowRequests::Ticket;

  /// The rows that were prefetched for one clock.
  struct Prefetched {
    RowCache rows;
    std::vector<Ticket> requests;
  };

  void require_batch(std::size_t keys, std::size_t bytes) const;
  void require_room(std::span<const RowKey> keys) const;
  [[nodiscard]] std::size_t most_rows() const { return std::min(max_push_rows, max_push_bytes / push_.record_bytes()); }
  [[nodiscard]] RowMessage message(Kind kind, Clock clock) const;
  [[nodiscard]] Ticket start(RowRequests::Request request, std::span<const std::size_t> places, bool to_all);
  awaitable<void> wait(std::function<bool()> is_done);
  void start_prefetch(std::vector<RowKey> keys, Clock clock, Prefetched& into);
  void prefetch_behind_push();
  void age_cache();

  RowFormat format_;
  RowCache cache_;  // Without the push of this clock, as are the next two.
  Prefetched current_;
  Prefetched next_;
  Records wanted_;                // The keys for the next clock.
  std::uint64_t generation_ = 0;  // A prefetch's answers are dropped if this has changed since it was sent.
  Records push_;
  RowRequests requests_;

  Ticket pushing_;
  bool progressed_ = false;
  bool is_waiting_ = false;
  std::uint64_t rows_without_room_ = 0;
  std::string full_shard_;

  ClockResult result_;
  std::chrono::microseconds began_{};
  std::chrono::microseconds waited_{};
};

}  // namespace paceline
