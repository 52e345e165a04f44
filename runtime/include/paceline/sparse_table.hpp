#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <boost/asio/awaitable.hpp>

namespace paceline {

class WorkerRows;

using RowKey = std::uint64_t;

/// Integers are exact, from -(2^31 - 1) to 2^31 - 1, and take only the rule Add.
template <class T>
concept RowElement = std::same_as<T, float> || std::same_as<T, std::int32_t>;

/// What a row holds before its first update. That follows from these fields and its key alone.
struct Initialiser {
  enum class Kind : std::uint8_t { uniform, normal };

  Kind kind = Kind::uniform;
  float mean = 0;
  float spread = 0;  ///< Half of the range, or the standard deviation. Integers are rounded.
  std::uint64_t seed = 0;
};

struct RowSpec {
  std::size_t width = 1;  ///< Up to 65,536.
  Initialiser initial;
  /// The most memory that one shard gives the table. With 0, all tables of all shards on a host share three quarters of
  /// its memory, or of its cgroup's limit.
  std::uint64_t shard_bytes = 0;
  /// The same for this worker's cache, and workers may differ in it. With 0, every read goes to the shards.
  std::uint64_t cache_bytes = std::uint64_t{64} << 20;
  /// A key gets a row at so many pushes, up to 65,535. The earlier ones are only counted.
  std::uint32_t admit_after = 1;
  /// A row that nobody has updated for so many clocks is dropped, and so is such a count. With 0, never.
  std::uint64_t expire_after = 0;
  /// The memory of those counts on all shards together, at 16 bytes for a key. It is rounded down to a multiple of
  /// 4 MiB. When it is full, the keys that were pushed longest ago are forgotten.
  std::uint64_t counter_bytes = std::uint64_t{64} << 20;
};

/// The clock in which prefetched rows will be read.
enum class ForClock : std::uint8_t { next, current };

/// Of the reads and the push of one clock.
struct ClockResult {
  /// The most clocks by which a row that was read could lag.
  std::uint64_t staleness = 0;
  std::uint64_t rows_cached = 0;      ///< That the cache served.
  std::uint64_t rows_fetched = 0;     ///< That a read had to ask for.
  std::uint64_t rows_prefetched = 0;  ///< That a read found asked for already.
  std::uint64_t messages = 0;         ///< To the shards.
  std::uint64_t bytes_pushed = 0;
  /// Rows that stay as they were, since the result would not have been finite or within an integer's range.
  std::uint64_t rows_refused = 0;
  /// As in StepResult.
  bool cut_due = false;
};

/// A worker's handle on a map from keys to rows, which lie on the shards. It does one operation at a time, on the
/// worker's executor. A batch is its rows one after another, and is borrowed until the call returns. It may be empty,
/// and may hold a key twice. If it has the wrong size, the call throws Error and changes nothing.
template <RowElement Element>
class SparseTable {
 public:
  /// With a bound of s, a read at clock c holds every update stamped c - s - 1 or earlier, and waits if need be.
  /// `staleness` lowers s for that purpose; it cannot raise it.
  [[nodiscard]] boost::asio::awaitable<std::vector<Element>> read_row(
      RowKey key, std::optional<std::uint32_t> staleness = {}) const;
  [[nodiscard]] boost::asio::awaitable<void> read_rows(std::span<const RowKey> keys, std::span<Element> rows,
                                                       std::optional<std::uint32_t> staleness = {}) const;

  /// Asks for rows and returns at once. It changes no guarantee of a read. Rows for the next clock travel now if the
  /// bound allows; those that would by then be too old, or lack this worker's push, come with the answer to that push.
  /// With ForClock::current, the reads of several tables share a round trip. Keys past 1 GiB of rows are passed over.
  void prefetch(std::span<const RowKey> keys, ForClock clock = ForClock::next) const;

  /// Adds to this clock's push. Under Add, this worker's reads show it at once. Under an optimizer it is a gradient,
  /// and they show its step after clock(). A push has at most 2^24 rows and 1 GiB.
  void inc(RowKey key, std::size_t element, Element value) const;
  void inc_rows(std::span<const RowKey> keys, std::span<const Element> rows) const;

  /// Ends the clock, and returns when its push has been applied. Gradients are means over `samples`. If a shard had no
  /// room for a new row, it throws Error; the clock has ended all the same, and the other rows are updated.
  [[nodiscard]] boost::asio::awaitable<ClockResult> clock(std::uint64_t samples = 1) const;

  /// How many clocks this worker has ended. A cut moves that up to the job's highest.
  [[nodiscard]] std::uint64_t clocks() const;
  /// Of all workers' pushes, as of this worker's last clock or cut.
  [[nodiscard]] std::uint64_t samples() const;

 private:
  friend class Worker;
  explicit SparseTable(std::shared_ptr<WorkerRows> table) : table_(std::move(table)) {}

  std::shared_ptr<WorkerRows> table_;
};

}  // namespace paceline
