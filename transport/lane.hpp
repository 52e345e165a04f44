#pragma once

#include <array>
#include <memory>
#include <span>

#include "transport/transfer.hpp"

namespace paceline {

/// The header of a grant frame: the receiver's word that it has an inbox.
struct Grant {
  RemoteSpan inbox;
  std::uint64_t slot_bytes = 0;
  std::uint64_t slots = 0;
};

/// The distance between an inbox's slots, which start on cache lines.
[[nodiscard]] constexpr std::size_t slot_stride(std::size_t slot_bytes) { return round_up(slot_bytes, 64); }

/// The sending half of a lane: its credits, and the transfers that wait for one. It does no I/O.
/// Its methods throw Error when the peer broke the protocol.
class Outbox {
 public:
  void push(Done& done) { waiting_.push(done); }
  /// The next transfer if it may leave now; a lend has then been given its slot.
  [[nodiscard]] Done* admit();

  void on_grant(const Grant& grant);
  /// Keeps a lend whose memory the peer reads in place, until its credit returns.
  void keep_on_loan(Done& done) { on_loan_[done.notes.frame.slot] = &done; }
  /// Moves the loans that this ends to `finished`.
  void on_credit(std::uint32_t slots, TransferQueue& finished);

  void abandon(TransferQueue& abandoned);

 private:
  Grant grant_;
  std::uint32_t free_slots_ = 0;
  std::uint32_t taken_slots_ = 0;
  TransferQueue waiting_;
  std::array<Done*, max_slots> on_loan_{};
};

/// The receiving half of a lane: where payloads land, and which slots are on lease.
class Inbox {
 public:
  /// `stored_bytes` is the largest payload that lands here. A carrier that lends in place stores only small ones.
  void open(Window window, std::size_t stored_bytes, Sharing sharing);
  [[nodiscard]] LocalSpan memory() const { return arena_->span(); }

  /// Throws Error unless the peer has a right to the slot that `frame` names.
  void check_lend(const Frame& frame) const;
  [[nodiscard]] std::span<std::byte> slot(const Frame& frame) const;

  /// `is_in_place` if the sender's memory is on loan, until the credit returns.
  void lease(std::uint8_t slot, bool is_in_place);
  /// Returns whether this is the first credit owed since take_owed.
  bool give_back(std::uint8_t slot);
  /// Whether the sender may be waiting for a credit that is owed.
  [[nodiscard]] bool is_credit_due() const;
  [[nodiscard]] std::uint32_t take_owed() { return std::exchange(owed_, 0); }

 private:
  Window window_;
  std::size_t stride_ = 0;
  std::shared_ptr<Arena> arena_;
  std::uint32_t leased_ = 0;
  std::uint32_t owed_ = 0;
  std::uint32_t in_place_ = 0;
};

}  // namespace paceline
