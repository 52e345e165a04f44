#pragma once

#include <chrono>
#include <memory>

#include <boost/asio/awaitable.hpp>
#include <boost/asio/io_context.hpp>

namespace paceline {

/// A condition variable for the coroutines of one loop. Test the condition again after each wait.
class Signal {
 public:
  explicit Signal(boost::asio::io_context& loop);
  Signal(const Signal&) = delete;
  Signal& operator=(const Signal&) = delete;
  ~Signal();

  /// Has the loop resume all who wait now.
  void notify();

  /// Also returns if the coroutine is cancelled, whose next await then throws.
  boost::asio::awaitable<void> wait();
  /// For a drain, which must run to its end even in a cancelled coroutine. Also returns after `limit` of real time.
  boost::asio::awaitable<void> wait_uncancellable(std::chrono::steady_clock::duration limit);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace paceline
