#pragma once

#include <chrono>
#include <memory>

#include <boost/asio/io_context.hpp>

namespace paceline {

class Poller;

/// Something that an event loop polls while it is busy. One Asio handler serves all of a loop's pollables, and keeps
/// each alive while it is awake. Loop's thread only.
class Pollable : public std::enable_shared_from_this<Pollable> {
 public:
  Pollable(const Pollable&) = delete;
  Pollable& operator=(const Pollable&) = delete;
  virtual ~Pollable() = default;

  /// Has poll() called soon, though never from inside this call.
  void wake();

 protected:
  explicit Pollable(boost::asio::io_context& loop);

  /// Does a bounded amount of work, and returns whether there was any.
  virtual bool poll() = 0;
  /// Arranges a wake() for when there is work. Returns false if there is some already.
  virtual bool prepare_to_sleep() = 0;
  /// Whether work can appear while the loop's thread only polls.
  [[nodiscard]] virtual bool worth_spinning() const { return true; }

 private:
  friend class Poller;

  Poller& poller_;
  std::chrono::steady_clock::time_point busy_at_;
  bool awake_ = false;
  bool busy_ = false;
};

/// A loop that spins does so for some microseconds in one handler. This is for a caller of `run_one`, who wants to see
/// a result as soon as it is there.
class SpinBreaker {
 public:
  explicit SpinBreaker(boost::asio::io_context& loop);

  /// Has that handler, or the next, return when it has polled each pollable once. Any thread.
  void interrupt() const;

 private:
  Poller& poller_;
};

}  // namespace paceline
