#pragma once

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "runtime/wire/role.hpp"
#include "transport/loop/handler_memory.hpp"

namespace paceline {

/// A thread that makes the calls on which a role's loop must not block, one task at a time. A task keeps the role
/// alive and allocates nothing. The role owns this. Loop's thread only.
class CopyThread {
 public:
  explicit CopyThread(Role& role) : role_(role) {}

  [[nodiscard]] bool is_busy() const { return busy_; }

  /// Calls `task` on the thread, and `then` back on the loop. What either throws fails the job.
  template <class Work, class Then>
  void start(Work task, Then then) {
    check(!std::exchange(busy_, true), "a copy thread has one task at a time");
    auto back = [this, then, alive = role_.shared_from_this(), work = boost::asio::make_work_guard(role_.loop())] {
      busy_ = false;
      attempt(then);
      if (failure_) role_.abort(*failure_);
      role_.notify();
    };
    boost::asio::post(thread_, placed_in(out_, [this, task, back = std::move(back)]() mutable {
                        attempt(task);
                        boost::asio::post(role_.loop(), placed_in(back_, std::move(back)));
                      }));
  }

 private:
  void attempt(const auto& action) {
    try {
      if (!failure_) action();
    } catch (const std::exception& error) {
      const auto* ours = dynamic_cast<const Error*>(&error);
      failure_ = Error(fmt::format("{}: {}", role_.name(), error.what()), ours ? ours->kind() : Error::Kind::running);
    }
  }

  Role& role_;
  bool busy_ = false;
  std::optional<Error> failure_;
  HandlerMemory out_{};
  HandlerMemory back_{};
  boost::asio::thread_pool thread_{1};
};

}  // namespace paceline
