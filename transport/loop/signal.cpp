#include "transport/loop/signal.hpp"

#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>

namespace paceline {

namespace asio = boost::asio;

// Waiters sleep on a timer, and a notification cancels their waits.
struct Signal::Timer : asio::steady_timer {
  explicit Timer(asio::io_context& loop) : asio::steady_timer(loop, time_point::max()) {}
};

Signal::Signal(asio::io_context& loop) : timer_(std::make_unique<Timer>(loop)) {}
Signal::~Signal() = default;

void Signal::notify() { timer_->cancel(); }

asio::awaitable<void> Signal::wait() {
  boost::system::error_code notified;
  co_await timer_->async_wait(asio::redirect_error(asio::use_awaitable, notified));
}

asio::awaitable<void> Signal::wait_uncancellable(std::chrono::steady_clock::duration limit) {
  // A second waiter shares the first one's limit: setting the timer again would wake the first.
  const auto now = Timer::clock_type::now();
  if (timer_->expiry() <= now || timer_->expiry() == Timer::time_point::max()) timer_->expires_at(now + limit);
  boost::system::error_code notified;
  co_await timer_->async_wait(
      asio::bind_cancellation_slot(asio::cancellation_slot(), asio::redirect_error(asio::use_awaitable, notified)));
}

}  // namespace paceline
