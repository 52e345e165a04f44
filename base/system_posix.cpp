#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/system.hpp"

namespace paceline {

// That of the file which holds this code, which for a program that is linked with us is the program.
std::filesystem::path own_program() {
  Dl_info file{};
  std::error_code unknown;
  if (::dladdr(reinterpret_cast<void*>(&own_program), &file) == 0) return {};
  return std::filesystem::canonical(file.dli_fname, unknown);
}

void end_with_parent(pid_t parent) {
  std::thread([parent] {
    sigset_t signals;
    sigfillset(&signals);
    ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
    while (::getppid() == parent) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    ::kill(::getpid(), SIGKILL);
  }).detach();
}

std::vector<unsigned> allowed_cpus() { return {}; }

bool sync_to_disk(int descriptor) {
#ifdef F_FULLFSYNC  // On macOS, fsync() leaves the data in the drive's cache. Some file systems have only that.
  if (::fcntl(descriptor, F_FULLFSYNC) == 0) return true;
#endif
  return ::fsync(descriptor) == 0;
}

bool drop_from_cache(int /*descriptor*/) { return true; }

}  // namespace paceline
