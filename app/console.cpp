#include "app/console.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include <fmt/format.h>

namespace paceline::app {
namespace {

constexpr std::chrono::seconds log_interval{5};
constexpr std::size_t bar_width = 20;

void write(std::FILE* stream, const std::string& text) {
  std::fputs(text.c_str(), stream);
  std::fflush(stream);
}

bool on_a_terminal() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDOUT_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

std::size_t columns() {
  winsize size{};
  return ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(result, [](unsigned char letter) { return letter < ' ' || letter == 0x7F; }, '?');
  return result;
}

void print_problem(std::string_view severity, std::string_view text) {
  write(stderr, fmt::format("paceline: {}: {}\n", severity, printable(text)));
}

Console::Console() : terminal_(on_a_terminal()) {}

void Console::line(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  erase_bar();
  write(stdout, printable(text) + "\n");
  last_line_ = std::chrono::steady_clock::now();
}

void Console::warning(std::string_view text) {
  const std::scoped_lock lock(mutex_);
  erase_bar();
  print_problem("warning", text);
}

void Console::show(ChildMessage kind, std::string_view text) {
  if (kind == ChildMessage::line) line(text);
  if (kind == ChildMessage::warning) warning(text);
  if (kind != ChildMessage::progress) return;
  const std::string rest(text.substr(text.find(' ') + 1));
  progress(std::strtod(rest.c_str(), nullptr), rest.substr(rest.find(' ') + 1));
}

void Console::progress(double fraction, std::string_view text) {
  const std::scoped_lock lock(mutex_);
  fraction = std::clamp(fraction, 0.0, 1.0);
  const auto status = fmt::format("{:3.0f}%  {}", 100 * fraction, printable(text));
  if (!terminal_) {
    if (std::chrono::steady_clock::now() - last_line_ >= log_interval) line(status);
    return;
  }
  const std::string filled(static_cast<std::size_t>(fraction * bar_width), '#');
  // A bar that wrapped could not be drawn over.
  write(stdout, "\r" + fmt::format("[{:.<{}}] {}", filled, bar_width, status).substr(0, columns() - 1) + "\033[K");
  bar_shown_ = true;
}

void Console::erase_bar() {
  if (std::exchange(bar_shown_, false)) write(stdout, "\r\033[K");
}

}  // namespace paceline::app
