#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace paceline {

/// This process's place among the tasks that a cluster's launcher started together.
struct Launch {
  std::string launcher;  ///< "mpirun", "mpiexec", "srun" or "Kubernetes".
  std::uint32_t task = 0;
  std::uint32_t tasks = 0;
  /// The same in all these tasks, and in no others. It is fit for a file's name, and empty if none can be had.
  std::string key;
  /// Whether all tasks are known to share this process's loopback.
  bool on_one_host = false;
  /// Under Kubernetes, where each task's Pod answers.
  std::vector<std::string> pods;
};

/// Empty unless a launcher started several tasks. Throws Error if its variables make no sense, or are those of a
/// launcher that is not supported.
[[nodiscard]] std::optional<Launch> detect_launch();
/// The same, for the pods of an Indexed Job or of Kubeflow alone.
[[nodiscard]] std::optional<Launch> detect_pods();

}  // namespace paceline
