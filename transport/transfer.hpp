#pragma once

#include <utility>

#include "transport/frame.hpp"

namespace paceline {

/// The size of an inbox.
struct Window {
  std::uint32_t slots = 0;
  std::uint64_t slot_bytes = 0;
  /// Whether a credit waits for a frame to ride on, as long as the sender needs none. For a lane of turns, not a
  /// stream.
  bool delays_credits = false;
};

/// Stands for one lend or put, and holds the link's notes on it, so that links allocate nothing for a message and
/// their queues are as bounded as their callers. It must stay where it is until on_done, and may then be used again.
class Done {
 public:
  /// The payload's memory is the caller's again. `sent` is false if the link ended first.
  virtual void on_done(bool sent) = 0;

  /// Whether on_done must wait until cutting the link can no longer lose it. On RDMA that costs a completion.
  bool must_outlive_cut = false;

  struct Notes {
    Frame frame;
    LocalSpan payload;
    RemoteSpan target;
    Done* next = nullptr;
    bool busy = false;
  } notes;

 protected:
  ~Done() = default;
};

/// For a frame that the link sends on its own account.
class UnwatchedDone final : public Done {
  void on_done(bool /*sent*/) override {}
};

/// First in, first out. A transfer is in at most one queue.
class TransferQueue {
 public:
  [[nodiscard]] bool empty() const { return first_ == nullptr; }
  [[nodiscard]] Done* front() const { return first_; }

  void push(Done& done) {
    done.notes.next = nullptr;
    (empty() ? first_ : last_->notes.next) = &done;
    last_ = &done;
  }

  Done& pop() { return *std::exchange(first_, first_->notes.next); }

  void take_all(TransferQueue& other) {
    while (!other.empty()) push(other.pop());
  }

 private:
  Done* first_ = nullptr;
  Done* last_ = nullptr;
};

}  // namespace paceline
