#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <paceline/run_on.hpp>

namespace paceline::blocking {

/// An event loop with a thread of its own. Every handle holds it, and drops it last. The thread ends when its roles'
/// links are closed.
class Loop {
 public:
  /// A wait calls `meanwhile` a few times a second. That may throw only after it has called abandon().
  [[nodiscard]] static std::shared_ptr<Loop> make(std::function<void()> meanwhile = {});

  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  [[nodiscard]] boost::asio::io_context& context() { return context_; }
  /// Stops it for good, whatever is under way. That cannot be destroyed, so its memory is never freed.
  void abandon();

  /// For `spin` it only yields its core, and then it sleeps.
  void wait(boost::asio::awaitable<void> work, std::chrono::microseconds spin = {});

  template <class Result>
  Result wait(boost::asio::awaitable<Result> work, std::chrono::microseconds spin = {}) {
    std::optional<Result> result;
    wait(keep(std::move(work), result), spin);
    return std::move(result).value();  // NOLINT(*-optional-access): it is set unless the wait threw.
  }

  template <class Function>
  auto call(Function function) {
    return wait(detail::call(std::move(function)));
  }

 private:
  explicit Loop(std::function<void()> meanwhile);

  // co_spawn itself would need a result that can be made from nothing.
  template <class Result>
  static boost::asio::awaitable<void> keep(boost::asio::awaitable<Result> work, std::optional<Result>& result) {
    result.emplace(co_await std::move(work));
  }

  std::function<void()> meanwhile_;
  boost::asio::io_context context_{1};
  boost::asio::executor_work_guard<boost::asio::io_context::executor_type> guard_{context_.get_executor()};
  std::thread thread_;
};

}  // namespace paceline::blocking
