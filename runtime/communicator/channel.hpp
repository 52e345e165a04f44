#pragma once

#include <deque>
#include <limits>

#include "runtime/communicator/request.hpp"
#include "transport/link.hpp"

namespace paceline::communication {

/// What each piece of a message says of it.
struct Envelope {
  std::uint64_t number = 0;
  std::uint64_t signature = 0;
  std::uint64_t bytes = 0;
  std::int64_t tag = 0;
  std::uint64_t offered_bytes = 0;
  friend bool operator==(const Envelope&, const Envelope&) = default;
};

/// One lane of a link, which carries one message at a time each way, in pieces of one size. A message has at least one.
/// Its memory is the caller's own: TCP uses that directly, and the other transports go through a few buffers.
class Channel {
 public:
  /// `on_sent` is called when a piece has left.
  Channel(Link& link, Lane lane, Window window, std::function<void()> on_sent);

  void begin_send(const Envelope& envelope, ByteSpan data);
  /// Gives the link the pieces that lie within `ready_bytes`, while the window has room.
  void send_pieces(std::size_t ready_bytes = std::numeric_limits<std::size_t>::max());
  [[nodiscard]] bool has_pieces_to_send() const { return has_pieces_to_send_; }
  [[nodiscard]] bool is_sending() const { return has_pieces_to_send_ || free_slots_.size() < slots_.size(); }
  /// The link ended with a piece on its way.
  [[nodiscard]] bool has_lost_a_piece() const { return has_lost_a_piece_; }

  /// Makes room for the peer's pieces, which wait there until then.
  void open();
  /// Without a `target`, the caller reads each piece itself.
  void begin_receive(const Envelope& envelope, std::byte* target);
  [[nodiscard]] bool is_receiving() const { return is_receiving_; }
  [[nodiscard]] const Envelope& expected() const { return expected_; }
  [[nodiscard]] std::size_t received_bytes() const { return received_bytes_; }
  /// Of the oldest piece that has arrived; null if there is none.
  [[nodiscard]] const Envelope* next_envelope() const { return arrived_.empty() ? nullptr : &arrived_.front().first; }
  [[nodiscard]] std::span<const std::byte> next_piece() const { return arrived_.front().second.bytes(); }
  /// Whether that is the one that the receive waits for.
  [[nodiscard]] bool has_expected_piece() const;
  void take_piece();
  /// Takes all that have arrived of the expected message.
  void take_pieces();
  void drop_pieces() { arrived_.clear(); }

  /// See Receiver.
  [[nodiscard]] ByteSpan place_for(const Header& header, std::size_t bytes) const;
  void on_piece(const Header& header, Lease lease);

 private:
  struct Slot final : Done {
    void on_done(bool sent) override;
    Channel* channel = nullptr;
  };

  [[nodiscard]] std::size_t next_piece_bytes() const;

  Link& link_;
  Lane lane_;
  Window window_;
  std::function<void()> on_sent_;

  std::vector<Slot> slots_;
  std::vector<Slot*> free_slots_;
  std::shared_ptr<Arena> buffers_;
  Envelope outgoing_;
  ByteSpan unsent_;
  bool has_pieces_to_send_ = false;
  bool has_lost_a_piece_ = false;

  bool is_open_ = false;
  std::deque<std::pair<Envelope, Lease>> arrived_;  // At most a window.
  Envelope expected_;
  std::byte* target_ = nullptr;
  std::size_t received_bytes_ = 0;
  bool is_receiving_ = false;
};

}  // namespace paceline::communication
