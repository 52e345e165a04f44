#pragma once

#include <future>
#include <type_traits>
#include <utility>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/use_awaitable.hpp>

namespace paceline {
namespace detail {

template <class Function>
boost::asio::awaitable<std::invoke_result_t<Function&>> call(Function function) {
  co_return function();
}

template <class Result>
boost::asio::awaitable<Result> outcome_of(boost::asio::awaitable<void> work, std::future<Result> outcome) {
  co_await std::move(work);
  co_return outcome.get();
}

}  // namespace detail

/// Calls `function` on `place` (a thread pool, or any executor), and resumes here with its result or its exception.
template <class Place, class Function>
[[nodiscard]] boost::asio::awaitable<std::invoke_result_t<Function&>> run_on(Place&& place, Function function) {
  // co_spawn would keep a share in the exception while the caller reads it. The count that makes that safe is in the
  // standard library, where ThreadSanitizer cannot see it.
  std::packaged_task<std::invoke_result_t<Function&>()> task(std::move(function));
  auto outcome = task.get_future();
  return detail::outcome_of(
      boost::asio::co_spawn(std::forward<Place>(place), detail::call(std::move(task)), boost::asio::use_awaitable),
      std::move(outcome));
}

}  // namespace paceline
