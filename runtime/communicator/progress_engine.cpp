#include "runtime/communicator/progress_engine.hpp"

#include <boost/asio/post.hpp>

namespace paceline::communication {
namespace {

using SteadyClock = std::chrono::steady_clock;

// After a poll(), the helper looks this often whether it is needed. So one that a wait() follows wakes no thread.
constexpr std::chrono::microseconds alert_interval{500};
// With nothing under way, the helper takes over after this long, for heartbeats and for ranks that come or go.
constexpr std::chrono::milliseconds idle_interval{20};

}  // namespace

ProgressEngine::ProgressEngine() : helper_([this] { run_helper(); }) {}

ProgressEngine::~ProgressEngine() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  helper_wanted_.notify_one();
  context_.stop();
  helper_.join();
}

void ProgressEngine::begin(std::function<void()> start) {
  ++unstarted_;
  ++unfinished_;
  boost::asio::post(context_, [this, start = std::move(start)] {
    --unstarted_;
    start();
  });
  spin_.interrupt();
}

void ProgressEngine::finish(Flag& is_done) {
  --unfinished_;
  is_done = true;
  spin_.interrupt();
  if (waiters_ == 0) return;
  const std::scoped_lock lock(mutex_);
  changed_.notify_all();
}

void ProgressEngine::run_loop(std::unique_lock<std::mutex>& lock, const auto& work) {
  lock.unlock();
  work();
  lock.lock();
  runner_ = Runner::nobody;
  last_run_ = SteadyClock::now();
  if (waiters_ > 0) changed_.notify_all();
}

bool ProgressEngine::wait(const Flag& is_done, SteadyClock::duration limit) {
  const auto deadline = SteadyClock::now() + limit;
  std::unique_lock lock(mutex_);
  if (runner_ != Runner::nobody) {
    ++waiters_;
    if (runner_ == Runner::helper) boost::asio::post(context_, [] {});
    changed_.wait_until(lock, deadline, [&] { return is_done || runner_ == Runner::nobody; });
    --waiters_;
  }
  if (is_done || runner_ != Runner::nobody) return is_done;
  runner_ = Runner::caller;
  run_loop(lock, [&] {
    while (!is_done && context_.run_one_until(deadline) > 0) {
    }
    spin_.interrupt();
    context_.poll_one();  // The last credits are still to leave, and a peer may wait for those.
  });
  return is_done;
}

void ProgressEngine::poll() {
  std::unique_lock lock(mutex_);
  if (runner_ == Runner::nobody) {
    runner_ = Runner::caller;
    run_loop(lock, [&] {
      while (context_.poll_one() > 0 && unstarted_ > 0) {
      }
    });
  }
  last_poll_ = SteadyClock::now();
  if (!std::exchange(helper_is_alert_, true)) helper_wanted_.notify_one();
}

void ProgressEngine::run_helper() {
  std::unique_lock lock(mutex_);
  while (!is_stopping_) {
    helper_is_alert_ = SteadyClock::now() - last_poll_ < idle_interval;
    helper_wanted_.wait_for(lock, helper_is_alert_ ? alert_interval : idle_interval);
    const bool has_work = unfinished_ > 0;
    const auto pause = has_work ? alert_interval / 2 : idle_interval;
    if (runner_ != Runner::nobody || waiters_ > 0 || SteadyClock::now() - last_run_ < pause) continue;
    runner_ = Runner::helper;
    run_loop(lock, [&] {
      while (waiters_ == 0 && !is_stopping_ && (!has_work || unfinished_ > 0)) context_.run_one();
      context_.poll_one();
    });
  }
}

}  // namespace paceline::communication
