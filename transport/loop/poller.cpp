#include "transport/loop/poller.hpp"

#include <algorithm>
#include <atomic>
#include <vector>

#include <boost/asio/post.hpp>

#include "transport/loop/handler_memory.hpp"
#include "transport/loop/spin_policy.hpp"

namespace paceline {

namespace asio = boost::asio;

class Poller final : public asio::execution_context::service {
 public:
  static inline asio::execution_context::id id;

  explicit Poller(asio::io_context& loop) : service(loop), loop_(loop) {}

  void add(Pollable& pollable) {
    if (stopped_) return;
    pollable.awake_ = true;
    awake_.push_back(pollable.shared_from_this());
    if (!std::exchange(scheduled_, true)) schedule();
  }

  void interrupt() { interrupted_.store(true, std::memory_order_relaxed); }

 private:
  using Time = std::chrono::steady_clock;

  // Other handlers wait at most this long behind a spin; each turn of the loop between spins costs a system call.
  static constexpr std::chrono::microseconds turn_time{4};
  // Polls that find nothing, between two looks at the clock. On shared memory a look costs more than a poll.
  static constexpr std::size_t idle_polls = 16;

  void shutdown() override {
    stopped_ = true;
    awake_.clear();
  }

  void schedule() {
    asio::post(loop_, placed_in(memory_, [this] { run(); }));
  }

  // A coroutine that a Signal resumes runs in here too, and what it throws is for the caller of the loop.
  void run() {
    try {
      take_turn();
    } catch (...) {
      schedule();
      throw;
    }
    scheduled_ = !awake_.empty();
    if (scheduled_) schedule();
  }

  // Without a spin, a turn is one pass, so that a simulation's order owes nothing to the real time.
  void take_turn() {
    const auto start = Time::now();
    for (bool spins = false;;) {
      for (std::size_t polls = awake_.size(); !poll_each() && spins && polls < idle_polls;) polls += awake_.size();
      const auto now = Time::now();
      spins = put_idle_to_sleep(now);
      if (!spins || now - start > turn_time || interrupted_.load(std::memory_order_relaxed)) break;
    }
    interrupted_.store(false, std::memory_order_relaxed);
  }

  // Returns whether any is busy.
  bool poll_each() {
    // NOLINTNEXTLINE(modernize-loop-convert): polling one may wake another, which grows the list.
    for (std::size_t i = 0; i < awake_.size(); ++i) {
      Pollable& pollable = *awake_[i];
      pollable.busy_ = false;
      if (pollable.poll()) pollable.busy_ = true;
    }
    return std::ranges::any_of(awake_, [](const auto& pollable) { return pollable->busy_; });
  }

  // Returns whether any may spin.
  bool put_idle_to_sleep(Time::time_point now) {
    bool any_spins = false;
    for (std::size_t i = 0; i < awake_.size();) {
      Pollable& pollable = *awake_[i];
      if (pollable.busy_) pollable.busy_at_ = now;
      const bool spins = pollable.worth_spinning() && spin_.allows(now, pollable.busy_at_);
      any_spins |= spins;
      if (spins || pollable.busy_ || !pollable.prepare_to_sleep()) {
        ++i;
      } else {
        pollable.awake_ = false;
        const auto last_reference = std::move(awake_[i]);  // Its destructor may wake another.
        awake_.erase(awake_.begin() + static_cast<std::ptrdiff_t>(i));
      }
    }
    return any_spins;
  }

  asio::io_context& loop_;
  std::vector<std::shared_ptr<Pollable>> awake_;
  SpinPolicy spin_;
  HandlerMemory memory_{};
  std::atomic<bool> interrupted_ = false;
  bool scheduled_ = false;
  bool stopped_ = false;
};

Pollable::Pollable(asio::io_context& loop) : poller_(asio::use_service<Poller>(loop)) {}

void Pollable::wake() {
  busy_ = true;
  if (!awake_) poller_.add(*this);
}

SpinBreaker::SpinBreaker(asio::io_context& loop) : poller_(asio::use_service<Poller>(loop)) {}

void SpinBreaker::interrupt() const { poller_.interrupt(); }

}  // namespace paceline
