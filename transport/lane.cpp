#include "transport/lane.hpp"

#include <bit>

namespace paceline {

Done* Outbox::admit() {
  if (waiting_.empty()) return nullptr;
  auto& notes = waiting_.front()->notes;
  if (notes.frame.type == FrameType::lend) {
    if (free_slots_ == 0) return nullptr;
    if (notes.frame.bytes > grant_.slot_bytes) {
      throw running_error("a message of {} bytes does not fit its inbox of {}", notes.frame.bytes, grant_.slot_bytes);
    }
    // The lowest free slot is the likeliest to be in the receiver's cache.
    const auto slot = static_cast<std::uint8_t>(std::countr_zero(free_slots_));
    free_slots_ &= ~(1U << slot);
    taken_slots_ |= 1U << slot;
    notes.frame.slot = slot;
    notes.target = grant_.inbox;
    notes.target.offset = slot * slot_stride(grant_.slot_bytes);
  }
  return &waiting_.pop();
}

void Outbox::on_grant(const Grant& grant) {
  if (grant_.slots != 0 || grant.slots == 0 || grant.slots > max_slots) throw running_error("it sent a bad grant");
  grant_ = grant;
  free_slots_ = static_cast<std::uint32_t>((std::uint64_t{1} << grant.slots) - 1);
}

void Outbox::on_credit(std::uint32_t slots, TransferQueue& finished) {
  if ((slots & ~taken_slots_) != 0) throw running_error("it returned a credit that it did not hold");
  taken_slots_ &= ~slots;
  free_slots_ |= slots;
  for (; slots != 0; slots &= slots - 1) {
    if (Done* loan = std::exchange(on_loan_[std::countr_zero(slots)], nullptr)) finished.push(*loan);
  }
}

void Outbox::abandon(TransferQueue& abandoned) {
  for (auto& loan : on_loan_) {
    if (loan != nullptr) abandoned.push(*std::exchange(loan, nullptr));
  }
  abandoned.take_all(waiting_);
}

void Inbox::open(Window window, std::size_t stored_bytes, Sharing sharing) {
  check(!arena_, "an inbox is opened once");
  check(window.slots >= 1 && window.slots <= max_slots, "a window has 1 to 32 slots");
  stride_ = slot_stride(stored_bytes);
  arena_ = Arena::allocate(stride_ * window.slots, sharing);
  window_ = window;
}

void Inbox::check_lend(const Frame& frame) const {
  if (frame.slot >= window_.slots || ((leased_ | owed_) >> frame.slot & 1U) != 0) {
    throw running_error("it sent a message without a credit");
  }
  if (frame.bytes > window_.slot_bytes) {
    throw running_error("it sent {} bytes to an inbox of {}", frame.bytes, window_.slot_bytes);
  }
}

std::span<std::byte> Inbox::slot(const Frame& frame) const {
  return {memory().subspan(frame.slot * stride_, frame.bytes).data, frame.bytes};
}

void Inbox::lease(std::uint8_t slot, bool is_in_place) {
  leased_ |= 1U << slot;
  in_place_ = is_in_place ? in_place_ | 1U << slot : in_place_ & ~(1U << slot);
}

bool Inbox::is_credit_due() const {
  const bool is_full = (leased_ | owed_) == (std::uint64_t{1} << window_.slots) - 1;
  return owed_ != 0 && (!window_.delays_credits || is_full || (owed_ & in_place_) != 0);
}

bool Inbox::give_back(std::uint8_t slot) {
  leased_ &= ~(1U << slot);
  return std::exchange(owed_, owed_ | 1U << slot) == 0;
}

}  // namespace paceline
