#pragma once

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

}  // namespace detail

/// Calls `function` on `place` (a thread pool, or any executor), and resumes here with its result or its exception.
template <class Place, class Function>
[[nodiscard]] boost::asio::awaitable<std::invoke_result_t<Function&>> run_on(Place&& place, Function function) {
  return boost::asio::co_spawn(std::forward<Place>(place), detail::call(std::move(function)),
                               boost::asio::use_awaitable);
}

}  // namespace paceline
