#include "runtime/communicator/channel.hpp"

#include <algorithm>

namespace paceline::communication {

Channel::Channel(Link& link, Lane lane, Window window, std::function<void()> on_sent)
    : link_(link), lane_(lane), window_(window), on_sent_(std::move(on_sent)), slots_(window.slots) {
  for (Slot& slot : slots_) {
    slot.channel = this;
    free_slots_.push_back(&slot);
  }
}

void Channel::Slot::on_done(bool sent) {
  channel->has_lost_a_piece_ |= !sent;
  channel->free_slots_.push_back(this);
  channel->on_sent_();
}

void Channel::begin_send(const Envelope& envelope, ByteSpan data) {
  check(!has_pieces_to_send_, "a channel sends one message at a time");
  outgoing_ = envelope;
  outgoing_.bytes = data.size();
  unsent_ = data;
  has_pieces_to_send_ = true;
}

void Channel::send_pieces(std::size_t ready_bytes) {
  while (has_pieces_to_send_ && !free_slots_.empty() && !has_lost_a_piece_) {
    const auto bytes = std::min<std::size_t>(unsent_.size(), window_.slot_bytes);
    if (outgoing_.bytes - unsent_.size() + bytes > ready_bytes) return;
    Slot& slot = *free_slots_.back();
    LocalSpan payload{unsent_.data(), bytes};
    if (const Transport transport = link_.info().transport;
        bytes > small_payload_bytes && transport != Transport::tcp) {
      if (!buffers_) {
        buffers_ = Arena::allocate(window_.slots * window_.slot_bytes,
                                   transport == Transport::shm ? Sharing::read : Sharing::none);
        link_.prepare(*buffers_);
      }
      payload = buffers_->span().subspan(static_cast<std::size_t>(&slot - slots_.data()) * window_.slot_bytes, bytes);
      std::copy_n(unsent_.data(), bytes, payload.data);
    }
    free_slots_.pop_back();
    unsent_ = unsent_.subspan(bytes);
    has_pieces_to_send_ = !unsent_.empty();
    link_.lend(Header::of(lane_, outgoing_), payload, slot);
  }
}

void Channel::open() {
  if (!std::exchange(is_open_, true)) link_.open_inbox(lane_, window_);
}

void Channel::begin_receive(const Envelope& envelope, std::byte* target) {
  open();
  expected_ = envelope;
  target_ = target;
  received_bytes_ = 0;
  is_receiving_ = true;
}

std::size_t Channel::next_piece_bytes() const {
  return std::min<std::size_t>(expected_.bytes - received_bytes_, window_.slot_bytes);
}

bool Channel::has_expected_piece() const {
  return is_receiving_ && !arrived_.empty() && arrived_.front().first == expected_ &&
         next_piece().size() == next_piece_bytes();
}

void Channel::take_piece() {
  if (is_receiving_) {
    const auto piece = next_piece();
    if (target_ != nullptr && piece.data() != target_ + received_bytes_) {
      std::ranges::copy(piece, target_ + received_bytes_);
    }
    received_bytes_ += piece.size();
    is_receiving_ = received_bytes_ < expected_.bytes;
  }
  arrived_.pop_front();
}

void Channel::take_pieces() {
  while (has_expected_piece()) take_piece();
}

ByteSpan Channel::place_for(const Header& header, std::size_t bytes) const {
  const bool is_next = is_receiving_ && arrived_.empty() && header.as<Envelope>() == expected_;
  return is_next && target_ != nullptr && bytes == next_piece_bytes() ? ByteSpan(target_ + received_bytes_, bytes)
                                                                      : ByteSpan();
}

void Channel::on_piece(const Header& header, Lease lease) {
  arrived_.emplace_back(header.as<Envelope>(), std::move(lease));
}

}  // namespace paceline::communication
