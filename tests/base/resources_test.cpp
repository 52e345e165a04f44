#include "base/resources.hpp"

#include <map>

#include "tests/support/expect_error.hpp"
#include "tests/support/scratch.hpp"

namespace paceline::test {
namespace {

std::pair<std::uint64_t, std::uint32_t> usable_with(const std::string& groups,
                                                    const std::map<std::string, std::string>& files) {
  Scratch root;
  std::filesystem::create_directories(root.path() / "proc/self");
  root.write("proc/self/cgroup", groups);
  for (const auto& [name, content] : files) {
    std::filesystem::create_directories((root.path() / "sys/fs/cgroup" / name).parent_path());
    root.write("sys/fs/cgroup/" + name, content);
  }
  return {usable_memory_bytes(root.path()), usable_cores(root.path())};
}

TEST(Resources, TheTightestLimitOfAnyCgroupAboveCounts) {
  const auto host = usable_with("", {});
  const std::pair<std::uint64_t, std::uint32_t> limited{5000, 1};
  EXPECT_EQ(
      usable_with("0::/a/b\n", {{"a/b/memory.max", "max\n"}, {"a/b/cpu.max", "max 100000\n"}, {"c/memory.max", "1\n"}}),
      host);
  EXPECT_EQ(usable_with("0::/a/b\n",
                        {{"a/b/memory.max", "9000\n"}, {"a/memory.max", "5000\n"}, {"a/cpu.max", "50000 100000\n"}}),
            limited);
  EXPECT_EQ(usable_with("4:memory:/a\n2:cpu,cpuacct:/unseen\n", {{"memory/a/memory.limit_in_bytes", "5000\n"},
                                                                 {"cpu/cpu.cfs_quota_us", "100000\n"},
                                                                 {"cpu/cpu.cfs_period_us", "100000\n"}}),
            limited);
  EXPECT_EQ(usable_with("2:cpu:/\n", {{"cpu/cpu.cfs_quota_us", "-1\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}), host);
}

}  // namespace
}  // namespace paceline::test
