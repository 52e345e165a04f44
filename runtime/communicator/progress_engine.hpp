#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>

#include "transport/loop/poller.hpp"

namespace paceline::communication {

/// An event loop that is run by a thread which waits for it, since waking another thread would take longer than a small
/// collective does. A helper thread runs it while nobody waits. Any thread may call these, but finish().
class ProgressEngine {
 public:
  using Flag = std::atomic<bool>;

  ProgressEngine();
  ProgressEngine(const ProgressEngine&) = delete;
  ProgressEngine& operator=(const ProgressEngine&) = delete;
  ~ProgressEngine();

  [[nodiscard]] boost::asio::io_context& context() { return context_; }

  /// Has the loop call `start`, after those of earlier calls. That must lead to one finish().
  void begin(std::function<void()> start);
  /// On the loop.
  void finish(Flag& is_done);

  /// Returns whether it was done within `limit`.
  bool wait(const Flag& is_done, std::chrono::steady_clock::duration limit);
  /// For a caller that will not wait now: does what can be done at once, and leaves the rest to the helper.
  void poll();

 private:
  void run_helper();
  /// Makes this thread the loop's while it calls `work`.
  void run_loop(std::unique_lock<std::mutex>& lock, const auto& work);

  boost::asio::io_context context_{1};
  boost::asio::executor_work_guard<boost::asio::io_context::executor_type> guard_{context_.get_executor()};
  SpinBreaker spin_{context_};
  std::atomic<std::size_t> unstarted_ = 0;
  std::atomic<std::size_t> unfinished_ = 0;
  std::atomic<std::size_t> waiters_ = 0;  // For the loop, or for what another thread finishes on it.

  std::mutex mutex_;
  std::condition_variable changed_;
  std::condition_variable helper_wanted_;
  enum class Runner : std::uint8_t { nobody, caller, helper } runner_ = Runner::nobody;
  std::chrono::steady_clock::time_point last_run_;
  std::chrono::steady_clock::time_point last_poll_;
  bool helper_is_alert_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::thread helper_;
};

}  // namespace paceline::communication
