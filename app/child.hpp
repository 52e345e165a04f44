#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "transport/file.hpp"

namespace paceline::app {

/// Another run of this program, with a pipe for its reports. It does not outlive this object, nor on Linux this
/// process, however that ends. It ignores Ctrl-C and a hang-up, which are for its parent to act on.
class Child {
 public:
  /// `words` starts with the program's name. Call it on the main thread, since the child ends with its maker.
  explicit Child(std::vector<std::string> words);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  [[nodiscard]] pid_t pid() const { return pid_; }
  /// Negative once the pipe has ended.
  [[nodiscard]] int message_descriptor() const { return reports_.get(); }

  /// Looks whether it has ended or stopped, and then returns the whole lines that it has written. It does not block.
  [[nodiscard]] std::vector<std::string> refresh();
  /// As waitpid gives it.
  [[nodiscard]] std::optional<int> end_status() const { return end_status_; }
  [[nodiscard]] bool stopped() const { return stopped_; }

  void signal(int number) const;
  void kill();

 private:
  pid_t pid_ = -1;
  File reports_;
  std::string partial_line_;
  std::optional<int> end_status_;
  bool stopped_ = false;
};

}  // namespace paceline::app
