#pragma once

#include <functional>

#include "runtime/consistency/scheduler.hpp"

namespace paceline {

/// A cluster as docs/reference/consistency.md models it.
struct ClusterModel {
  std::uint32_t workers = 1;
  std::uint32_t shards = 1;
  double model_bytes = 0;
  double bytes_per_second = 1;  ///< Of each host's link, each way.
  double latency_seconds = 0;
  std::uint64_t clocks = 1;  ///< It runs until the workers have made so many pushes each, on average.
  /// Whether a worker gives up a step as soon as its push could only be dropped. Paceline's own workers do not.
  bool cancels_late = false;
  std::function<double(Rank, Clock)> step_seconds;
  /// Whether a push is of one fragment, and travels during the next clock's steps.
  bool streams = false;
};

struct Forecast {
  double seconds = 0;
  std::uint64_t pushes = 0;
  std::uint64_t dropped = 0;
  std::uint64_t updates = 0;
  double compute_seconds = 0;  ///< Of all workers, as is the next.
  double wait_seconds = 0;
  std::uint64_t reads = 0;
  std::uint64_t staleness_sum = 0;  ///< In clocks, over the reads.
  std::uint64_t staleness_max = 0;

  /// Of one run after another.
  Forecast& operator+=(const Forecast& next);
};

/// Runs the real scheduler in virtual time.
[[nodiscard]] Forecast forecast(const ClusterModel& cluster, const Consistency& consistency,
                                std::unique_ptr<Policy> policy = nullptr);

}  // namespace paceline
