#pragma once

#include <map>

#include "runtime/wire/control.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

/// The job's processes as the user sees them, and the judge of whether a live worker is stuck. It does no I/O.
class ProcessList {
 public:
  struct Stall {
    bool is_fatal = false;
    double seconds = 0;
  };

  explicit ProcessList(Duration patience) : patience_seconds_(std::chrono::duration<double>(patience).count()) {}

  void add(Status::Process process);
  /// A worker that left stays listed, and one that was evicted does not.
  void on_leave(Rank rank);
  void on_eviction(Rank rank);
  void on_shard_lost(std::uint32_t rank);
  /// Returns a stall when one is worth a warning, and when it has lasted too long.
  [[nodiscard]] std::optional<Stall> on_progress(Rank rank, const ProgressReport& report);

  /// The coordinator, the shards and the workers, each by rank.
  [[nodiscard]] std::vector<Status::Process> processes() const;

 private:
  struct Entry {
    Status::Process process;
    double warned_at_seconds = 0;
  };

  [[nodiscard]] double longest_wait_seconds() const;

  double patience_seconds_;
  std::vector<Status::Process> servers_;
  std::map<Rank, Entry> workers_;
};

}  // namespace paceline
