#pragma once

#include <paceline/subscriber.hpp>

#include "runtime/subscriber/shard_links.hpp"
#include "runtime/wire/layout.hpp"

namespace paceline {

/// What stands behind Subscriber, which describes the calls: it has the partitions agree on a version, and reads that.
/// Callers of its coroutines keep it alive.
class SubscriberRole final : public ShardLinks {
 public:
  /// It reads the first of `names` that the job has.
  static awaitable<Subscriber> connect(Environment environment, Options options, std::vector<std::string> names);
  [[nodiscard]] static const std::shared_ptr<SubscriberRole>& of(const Subscriber& subscriber) {
    return subscriber.role_;
  }

  using ShardLinks::ShardLinks;

  awaitable<void> read_rows(std::span<const RowKey> keys, std::span<std::byte> rows, bool are_integers);
  awaitable<bool> pull();
  [[nodiscard]] std::span<const float> weights(const std::string& tensor) const;
  [[nodiscard]] Clock version() const { return held_.complete_before; }
  [[nodiscard]] const VersionVector& clocks() const { return held_.clocks; }

 private:
  struct Version {
    Epoch epoch;
    VersionVector clocks;
    Clock complete_before;
    std::uint64_t losses = 0;  // After one, the same epoch and clocks may be those of another run.
  };
  /// One try at a read. Its partitions are those that it concerns, by their place.
  struct Attempt {
    std::vector<Peer*> primaries;
    PartitionRange range;
    std::map<std::uint32_t, std::vector<RowKey>> keys;
    Version version;
  };
  enum class Result : std::uint8_t { whole, missed, late, failed };

  void begin_read();
  awaitable<void> retry(std::function<awaitable<bool>(Attempt&)> read);
  awaitable<bool> try_rows(Attempt& attempt, std::span<const RowKey> keys, std::span<std::byte> rows);
  awaitable<bool> try_weights(Attempt& attempt);
  awaitable<bool> fetch_chunks(Attempt& attempt, const Layout& layout, std::vector<float>& to);
  static void release(const Attempt& attempt);
  awaitable<bool> agree(Attempt& attempt, bool needs_one_version);
  awaitable<Result> ask_for(Attempt& attempt, std::optional<VersionVector> version, Duration patience);
  awaitable<Result> await_replies(const Attempt& attempt, std::size_t count, bool stops_at_miss, Duration patience);
  void on_reply(VersionReply reply) override;

  bool is_reading_ = false;
  Duration read_began_{};
  std::uint64_t request_id_ = 0;
  std::map<std::uint32_t, VersionReply> replies_;  // To that request, by partition.
  Epoch margins_epoch_;
  std::map<Rank, std::uint64_t> margins_;  // How far each worker may get while a request travels.

  Version held_;
  std::map<std::string, std::pair<std::size_t, std::size_t>> spans_;  // Of the tensors in `weights_`, after a pull.
  std::vector<float> weights_;
  std::vector<float> incoming_;
};

}  // namespace paceline
