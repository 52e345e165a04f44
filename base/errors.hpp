#pragma once

#include <cerrno>
#include <system_error>
#include <utility>

#include <fmt/format.h>
#include <paceline/error.hpp>

namespace paceline {

template <class... Args>
[[nodiscard]] Error input_error(fmt::format_string<Args...> format, Args&&... args) {
  return Error(fmt::format(format, std::forward<Args>(args)...), Error::Kind::input);
}

template <class... Args>
[[nodiscard]] Error running_error(fmt::format_string<Args...> format, Args&&... args) {
  return Error(fmt::format(format, std::forward<Args>(args)...), Error::Kind::running);
}

[[nodiscard]] inline std::string errno_text(int code = errno) { return std::generic_category().message(code); }

[[noreturn]] void abort_on_bug(const char* claim, const char* file, int line);

/// Guards against our own bugs, in release builds too. Never use it on what a user or a peer supplied.
inline void check(bool holds, const char* claim, const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
  if (!holds) [[unlikely]] {
    abort_on_bug(claim, file, line);
  }
}

}  // namespace paceline
