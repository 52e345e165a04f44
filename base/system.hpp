#pragma once

#include <sys/types.h>

#include <filesystem>
#include <vector>

/// What Linux does its own way: in system_linux.cpp, or else in system_posix.cpp.
namespace paceline {

/// Empty if it is unknown.
[[nodiscard]] std::filesystem::path own_program();
/// Has this process killed when its parent ends, or now if that is no longer `parent`.
void end_with_parent(pid_t parent);
/// The numbers of those that this process may run on. Empty if the system does not say.
[[nodiscard]] std::vector<unsigned> allowed_cpus();

/// Both return false, and set errno, if the file cannot be written.
[[nodiscard]] bool sync_to_disk(int descriptor);
/// So that writing a large file does not push all else out of memory.
[[nodiscard]] bool drop_from_cache(int descriptor);

}  // namespace paceline
