#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace paceline {

/// This process's place among the tasks that a cluster's launcher started together.
struct Launch {
  std::string launcher;  ///< "mpirun", "mpiexec" or "srun".
  std::uint32_t task = 0;
  std::uint32_t tasks = 0;
  /// The same in all these tasks, and in no others. It is fit for a file's name, and empty if none can be had.
  std::string key;
  /// Whether all tasks are known to share this process's loopback.
  bool on_one_host = false;
};

/// Empty unless a launcher started several tasks. Throws Error if its variables make no sense, or are those of a
/// launcher that is not supported.
[[nodiscard]] std::optional<Launch> detect_launch();

}  // namespace paceline
