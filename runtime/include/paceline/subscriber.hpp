#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <paceline/error.hpp>
#include <paceline/options.hpp>
#include <paceline/sparse_table.hpp>

namespace paceline {

class SubscriberRole;

/// Reads one table of a running job. It trains nothing, holds nobody back, and follows a failover. It lives on the
/// io_context that it connected from, and does one read at a time. Once the job has ended, its reads throw Error.
class Subscriber {
 public:
  /// Of `options` it takes the coordinator, the job if that is not empty, the secret, the links' settings and the
  /// timeouts. It waits for a job that has yet to start or to declare the table.
  [[nodiscard]] static boost::asio::awaitable<Subscriber> connect(Options options, std::string table);

  Subscriber(Subscriber&&) noexcept = default;
  Subscriber& operator=(Subscriber&&) = delete;
  ~Subscriber();

  /// Of a sparse table's rows, and 0 for a dense table.
  [[nodiscard]] std::size_t width() const;
  /// Of a dense table's tensors, by name.
  [[nodiscard]] std::map<std::string, std::vector<std::size_t>> shapes() const;

  /// Of a sparse table, as it is now: up to 2^20 rows and 64 MiB. Each row is whole, and under bsp all are of one
  /// version.
  [[nodiscard]] boost::asio::awaitable<void> read_rows(std::span<const RowKey> keys, std::span<float> rows) const;
  [[nodiscard]] boost::asio::awaitable<void> read_rows(std::span<const RowKey> keys,
                                                       std::span<std::int32_t> rows) const;

  /// Takes a version of a dense table that is no older than this call: each push is in all of it or in none. Returns
  /// whether that is another than the last. If it throws, the last one stays.
  [[nodiscard]] boost::asio::awaitable<bool> pull() const;
  /// In row-major order, as of the last pull(), and valid until the next.
  [[nodiscard]] std::span<const float> weights(const std::string& tensor) const;

  /// The last read has every update that is stamped earlier than this. Under bsp it has no other.
  [[nodiscard]] std::uint64_t version() const;
  /// How many clocks of each worker the last read has, by rank. For a sparse table under ssp or asp, at least so many.
  [[nodiscard]] std::map<std::uint32_t, std::uint64_t> clocks() const;

 private:
  friend class SubscriberRole;
  explicit Subscriber(std::shared_ptr<SubscriberRole> role) : role_(std::move(role)) {}

  std::shared_ptr<SubscriberRole> role_;
};

}  // namespace paceline
