#include "transport/loop/poller.hpp"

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

 private:
  using Time = std::chrono::steady_clock;

  // Other handlers wait at most this long behind a spin; each turn of the loop between spins costs a system call.
  static constexpr std::chrono::microseconds turn_time{4};

  void shutdown() override {
    stopped_ = true;
    awake_.clear();
  }

  void schedule() {
    asio::post(loop_, placed_in(memory_, [this] { run(); }));
  }

  void run() {
    const auto start = Time::now();
    while (true) {
      // NOLINTNEXTLINE(modernize-loop-convert): polling one may wake another, which grows the list.
      for (std::size_t i = 0; i < awake_.size(); ++i) {
        Pollable& pollable = *awake_[i];
        pollable.busy_ = false;
        if (pollable.poll()) pollable.busy_ = true;
      }
      const auto now = Time::now();
      if (put_idle_to_sleep(now) || awake_.empty() || now - start > turn_time) break;
    }
    scheduled_ = !awake_.empty();
    if (scheduled_) schedule();
  }

  // Returns whether any was busy, and so may have given the loop other handlers to run.
  bool put_idle_to_sleep(Time::time_point now) {
    bool any_busy = false;
    for (std::size_t i = 0; i < awake_.size();) {
      Pollable& pollable = *awake_[i];
      if (pollable.busy_) {
        any_busy = true;
        pollable.busy_at_ = now;
      }
      const bool stays = pollable.busy_ || (pollable.worth_spinning() && spin_.allows(now, pollable.busy_at_));
      if (stays || !pollable.prepare_to_sleep()) {
        ++i;
      } else {
        pollable.awake_ = false;
        const auto last_reference = std::move(awake_[i]);  // Its destructor may wake another.
        awake_.erase(awake_.begin() + static_cast<std::ptrdiff_t>(i));
      }
    }
    return any_busy;
  }

  asio::io_context& loop_;
  std::vector<std::shared_ptr<Pollable>> awake_;
  SpinPolicy spin_;
  HandlerMemory memory_{};
  bool scheduled_ = false;
  bool stopped_ = false;
};

Pollable::Pollable(asio::io_context& loop) : poller_(asio::use_service<Poller>(loop)) {}

void Pollable::wake() {
  busy_ = true;
  if (!awake_) poller_.add(*this);
}

}  // namespace paceline
