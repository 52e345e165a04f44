#pragma once

#include <cerrno>
#include <string_view>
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

template <class... Args>
[[nodiscard]] Error eviction_error(fmt::format_string<Args...> format, Args&&... args) {
  return Error("evicted: " + fmt::format(format, std::forward<Args>(args)...), Error::Kind::running,
               Error::Outcome::evicted);
}

inline constexpr std::string_view resume_advice = "; resume from a checkpoint";

template <class... Args>
[[nodiscard]] Error resumable_error(fmt::format_string<Args...> format, Args&&... args) {
  return Error(fmt::format(format, std::forward<Args>(args)...).append(resume_advice), Error::Kind::running,
               Error::Outcome::resumable);
}

/// For a caller that resumes the job itself, or knows the command that does.
[[nodiscard]] inline std::string without_advice(const Error& error) {
  std::string_view cause = error.what();
  if (cause.ends_with(resume_advice)) cause.remove_suffix(resume_advice.size());
  return std::string(cause);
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
