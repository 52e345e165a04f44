#pragma once

#include <algorithm>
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

  void add(Status::Process process) {
    if (process.kind == RoleKind::worker) {
      const Rank rank{process.rank};
      workers_[rank].process = std::move(process);
      return;
    }
    servers_.push_back(std::move(process));
    std::ranges::sort(servers_, {},
                      [](const Status::Process& one) { return std::pair(one.kind == RoleKind::shard, one.rank); });
  }

  /// A worker that left stays listed, and one that was evicted does not.
  void on_leave(Rank rank) { workers_.at(rank).process.has_left = true; }
  void on_eviction(Rank rank) { workers_.erase(rank); }
  void on_shard_gone(std::uint32_t rank) {
    std::erase_if(servers_,
                  [rank](const auto& server) { return server.kind == RoleKind::shard && server.rank == rank; });
  }
  /// Returns a stall when one is worth a warning, and when it has lasted too long.
  [[nodiscard]] std::optional<Stall> on_progress(Rank rank, const ProgressReport& report) {
    Entry& entry = workers_.at(rank);
    entry.process.progress = report;
    // The threshold doubles, so that a worker whose every step is long is named once.
    const double warning_seconds =
        std::min(patience_seconds_,
                 std::max(std::min(patience_seconds_ / 2, latest_warning_seconds), 2 * entry.warned_at_seconds));
    if (waits(report) || !(report.seconds > warning_seconds)) return std::nullopt;
    // Between steps a program may do as it likes, for as long as nobody waits.
    const double stalled =
        report.activity == Activity::computing ? report.seconds : std::min(report.seconds, longest_wait_seconds());
    if (stalled <= warning_seconds) return std::nullopt;
    entry.warned_at_seconds = stalled;
    return Stall{stalled > patience_seconds_, stalled};
  }

  /// Whether it has been waiting for some other process for a while.
  [[nodiscard]] bool is_held_up(Rank rank) const {
    const ProgressReport& report = workers_.at(rank).process.progress;
    return waits(report) && report.seconds >= 1;
  }

  /// The coordinator, the shards and the workers, each by rank.
  [[nodiscard]] std::vector<Status::Process> processes() const {
    std::vector<Status::Process> all = servers_;
    for (const auto& [rank, entry] : workers_) all.push_back(entry.process);
    return all;
  }

 private:
  static constexpr double latest_warning_seconds = 30;

  struct Entry {
    Status::Process process;
    double warned_at_seconds = 0;
  };

  [[nodiscard]] static bool waits(const ProgressReport& report) {
    return report.activity == Activity::waiting || report.activity == Activity::at_cut;
  }
  [[nodiscard]] double longest_wait_seconds() const {
    double longest = 0;
    for (const auto& [rank, entry] : workers_) {
      const Status::Process& process = entry.process;
      if (!process.has_left && waits(process.progress)) longest = std::max(longest, process.progress.seconds);
    }
    return longest;
  }

  double patience_seconds_;
  std::vector<Status::Process> servers_;
  std::map<Rank, Entry> workers_;
};

}  // namespace paceline
