#pragma once

#include <cstdint>
#include <filesystem>

/// What this process may use: the host's, or less where its cgroup or a group above that has a limit. `root` is where
/// proc/ and sys/ lie.
namespace paceline {

[[nodiscard]] std::uint64_t usable_memory_bytes(const std::filesystem::path& root = "/");
/// Within its affinity too. A quota is rounded up.
[[nodiscard]] std::uint32_t usable_cores(const std::filesystem::path& root = "/");

}  // namespace paceline
