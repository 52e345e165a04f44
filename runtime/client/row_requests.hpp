#pragma once

#include <deque>
#include <list>

#include "runtime/partition/row_format.hpp"
#include "runtime/wire/row_channel.hpp"

namespace paceline {

/// The reads and the push that a worker has under way on one sparse table. It splits each among the shards, sends them
/// in their order without waiting, and after a failover sends again what was not answered.
class RowRequests {
 public:
  struct Request {
    RowMessage message;
    std::span<const RowKey> keys;   ///< Of a read.
    const Records* push = nullptr;  ///< Of a push.
    /// Given each answer, with the places of its rows among `keys`.
    std::function<void(const Peer&, const RowMessage&, std::span<const std::size_t>, const std::byte* rows)> on_answer;
    std::size_t open_shards = 0;
  };
  using Ticket = std::shared_ptr<Request>;

  /// `may_send` is asked before each piece, since what a request borrows may be gone once its role is ending.
  RowRequests(const RowFormat& format, Lane lane, std::function<bool()> may_send)
      : format_(format), lane_(lane), may_send_(std::move(may_send)) {}

  [[nodiscard]] std::size_t shards() const { return shards_.size(); }
  void set_shards(std::size_t count) { shards_.resize(count); }
  [[nodiscard]] bool is_linked(std::size_t shard) const { return shards_[shard].channel != nullptr; }
  /// It sends nothing before pump().
  void link(std::size_t shard, Peer& peer);
  void pump(std::size_t shard) { shards_[shard].channel->pump(); }
  void unlink(std::size_t shard);

  /// For the keys or records at `places`. With `to_all`, even a shard that has none of those is sent a piece.
  Ticket start(Request request, std::span<const std::size_t> places, bool to_all);
  /// Returns whether that was a request's last answer. Throws Error if it cannot be right.
  bool on_answer(std::size_t shard, const Peer& peer, const RowMessage& answer, std::span<const std::byte> rows);

  /// The first that owes an answer, or shards() if none does.
  [[nodiscard]] std::size_t awaited_shard() const;
  /// On all shards, as of their last answers.
  [[nodiscard]] std::uint64_t rows_stored() const;

 private:
  /// One shard's part of a request.
  struct Part {
    Ticket request;
    std::vector<std::size_t> places;
    std::size_t sent = 0;
    std::size_t answered = 0;
    bool is_sending = true;
    bool is_resent = false;
  };
  struct Shard {
    std::unique_ptr<RowChannel> channel;  // Null during a failover.
    std::list<Part> parts;
    std::uint32_t rows_stored = 0;
  };

  [[nodiscard]] std::size_t rows_per_piece() const {
    return format_.window.slot_bytes / (format_.pushed_floats() * sizeof(float));
  }
  [[nodiscard]] std::optional<RowChannel::Piece> write_piece(Shard& shard, float* buffer) const;

  const RowFormat& format_;
  Lane lane_;
  std::function<bool()> may_send_;
  std::deque<Shard> shards_;
  std::vector<std::unique_ptr<RowChannel>> closed_;  // Until they are idle.
};

}  // namespace paceline
