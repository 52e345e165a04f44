#include "app/child.hpp"

#include <sys/wait.h>

#include <array>
#include <csignal>

#include "app/child_message.hpp"
#include "base/system.hpp"

namespace paceline::app {
namespace {

constexpr int status_cannot_run = 127;

[[noreturn]] void become(const std::string& program, std::vector<std::string>& words, int reports) {
  for (const int number : {SIGINT, SIGHUP}) std::signal(number, SIG_IGN);
  ::dup2(reports, message_descriptor);
  ::fcntl(message_descriptor, F_SETFD, 0);
  std::vector<char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  ::execvp(program.c_str(), pointers.data());
  ::_exit(status_cannot_run);
}

}  // namespace

Child::Child(std::vector<std::string> words) {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) throw running_error("cannot make a pipe: {}", errno_text());
  reports_ = File(ends[0]);
  const File childs_end(ends[1]);
  for (const int end : ends) {
    ::fcntl(end, F_SETFD, FD_CLOEXEC);
    ::fcntl(end, F_SETFL, O_NONBLOCK);
  }
  // By its real path, so that the process is listed under the program's name.
  const auto path = own_program();
  const auto program = path.empty() ? words.front() : path.string();
  pid_ = ::fork();
  if (pid_ < 0) throw running_error("cannot start a process: {}", errno_text());
  if (pid_ == 0) become(program, words, childs_end.get());
}

Child::~Child() { kill(); }

void Child::signal(int number) const {
  if (!end_status_) ::kill(pid_, number);
}

void Child::kill() {
  if (end_status_) return;
  ::kill(pid_, SIGKILL);
  int status = 0;
  while (::waitpid(pid_, &status, 0) < 0 && errno == EINTR) continue;
  end_status_ = status;
}

std::vector<std::string> Child::refresh() {
  int status = 0;
  while (!end_status_ && ::waitpid(pid_, &status, WNOHANG | WUNTRACED | WCONTINUED) > 0) {
    stopped_ = WIFSTOPPED(status);
    if (WIFEXITED(status) || WIFSIGNALED(status)) end_status_ = status;
  }

  std::vector<std::string> lines;
  std::array<char, 4096> buffer{};
  while (reports_) {
    const auto count = ::read(reports_.get(), buffer.data(), buffer.size());
    if (count < 0 && would_block()) break;
    if (count <= 0) reports_ = File();
    for (ssize_t at = 0; at < count; ++at) {
      if (buffer[at] == '\n') {
        lines.push_back(std::exchange(partial_line_, {}));
      } else {
        partial_line_ += buffer[at];
      }
    }
  }
  return lines;
}

}  // namespace paceline::app
