#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "base/system.hpp"

namespace paceline {

std::filesystem::path own_program() {
  std::error_code unknown;
  return std::filesystem::read_symlink("/proc/self/exe", unknown);
}

void end_with_parent(pid_t parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) std::raise(SIGKILL);
}

std::vector<unsigned> allowed_cpus() {
  std::vector<unsigned> cpus;
  cpu_set_t allowed;
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0) return cpus;
  for (unsigned cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

bool sync_to_disk(int descriptor) { return ::fsync(descriptor) == 0; }

bool drop_from_cache(int descriptor) {
  if (::fdatasync(descriptor) != 0) return false;
  ::posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
  return true;
}

}  // namespace paceline
