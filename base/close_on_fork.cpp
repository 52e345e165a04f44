#include "base/close_on_fork.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <mutex>

namespace paceline {

#ifndef PACELINE_POSIX_ONLY
namespace {

// The mark is the signal that the file would send under O_ASYNC, which we never set. It ends with the file, whoever
// closes that, while a list of numbers would go stale. No program asks for this signal.
constexpr int mark = SIGSTKFLT;

std::mutex marking;
int highest_marked = -1;

// The numbers stay taken, since the child's copies of our objects may still close them.
void replace_marked_files() {
  const int null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (int descriptor = 0; descriptor <= highest_marked; ++descriptor) {
    if (::fcntl(descriptor, F_GETSIG) == mark && ::dup3(null, descriptor, O_CLOEXEC) < 0) ::close(descriptor);
  }
  if (null >= 0) ::close(null);
  marking.unlock();
}

}  // namespace

int close_on_fork(const std::function<int()>& open) {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork([] { marking.lock(); }, [] { marking.unlock(); }, replace_marked_files);
  const std::scoped_lock lock(marking);
  const int descriptor = open();
  if (descriptor >= 0) ::fcntl(descriptor, F_SETSIG, mark);
  highest_marked = std::max(highest_marked, descriptor);
  return descriptor;
}
#else
int close_on_fork(const std::function<int()>& open) { return open(); }
#endif

void close_on_fork(int descriptor) {
  close_on_fork([descriptor] { return descriptor; });
}

}  // namespace paceline
