#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <string_view>

#include <paceline/log.hpp>

#include "app/child_message.hpp"

namespace paceline::app {

/// `text` on one line, with nothing that a terminal would act on.
[[nodiscard]] std::string printable(std::string_view text);

/// One line on standard error.
void print_problem(std::string_view severity, std::string_view text);

/// Standard output during a run: lines, with a bar below them on a terminal, and now and then a plain line in a log.
/// Any thread.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { erase_bar(); }

  void line(std::string_view text);
  void warning(std::string_view text);
  /// Shows lines, warnings and progress. The rest is for whoever runs the roles.
  void show(ChildMessage kind, std::string_view text);
  [[nodiscard]] ChildMessageSink sink() {
    return [this](ChildMessage kind, std::string_view text) { show(kind, text); };
  }
  [[nodiscard]] LogSink log() {
    return [this](Severity severity, std::string_view text) {
      severity == Severity::warning ? warning(text) : line(text);
    };
  }

 private:
  void progress(double fraction, std::string_view text);
  void erase_bar();

  std::recursive_mutex mutex_;
  bool terminal_;
  bool bar_shown_ = false;
  std::chrono::steady_clock::time_point last_line_ = std::chrono::steady_clock::now();
};

}  // namespace paceline::app
