#include "base/resources.hpp"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>
#include <vector>

#include "base/system.hpp"

namespace paceline {
namespace {

// In both versions of cgroups. A container may see its own group as the top one, so some of these do not exist.
std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& root, const std::string& controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, group);) {
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    folders.push_back(root / "sys/fs/cgroup" / (controllers.empty() ? "" : controller));
    for (const auto& name : std::filesystem::path(group).relative_path()) folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace

std::uint64_t usable_memory_bytes(const std::filesystem::path& root) {
  auto bytes = static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE));
  for (const auto& folder : cgroup_folders(root, "memory")) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (std::uint64_t limit = 0; std::ifstream(folder / file) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

std::uint32_t usable_cores(const std::filesystem::path& root) {
  std::int64_t cores = std::max(std::thread::hardware_concurrency(), 1U);
  if (const auto allowed = allowed_cpus(); !allowed.empty()) cores = std::ssize(allowed);
  for (const auto& folder : cgroup_folders(root, "cpu")) {
    std::int64_t quota_us = 0;
    std::int64_t period_us = 0;
    std::ifstream(folder / "cpu.max") >> quota_us >> period_us;
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota_us;
    std::ifstream(folder / "cpu.cfs_period_us") >> period_us;
    if (quota_us > 0 && period_us > 0) cores = std::min(cores, (quota_us + period_us - 1) / period_us);
  }
  return static_cast<std::uint32_t>(cores);
}

}  // namespace paceline
