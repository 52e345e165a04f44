#pragma once

#include <chrono>
#include <future>

#include "train/checkpoints.hpp"

namespace paceline::train {

/// Writes a run's files, on the worker that is the leader: the lowest rank that is left. One thread at a time.
class RunWriter {
 public:
  RunWriter(const Job& job, RunFolder folder, LogSink log)
      : job_(job), folder_(std::move(folder)), log_(std::move(log)) {}

  /// Has the metrics end with `last`, whatever an earlier run or leader left there. Only the first call does anything.
  void become_leader(const Metrics& last);
  [[nodiscard]] bool is_leader() const { return is_leader_; }
  void write_metrics(const Metrics& metrics) { folder_.append_metrics(metrics); }
  /// That of the last checkpoint, whose writing is over.
  [[nodiscard]] const Snapshot& last_snapshot() const { return snapshot_; }

  /// For all later checkpoints.
  void set_record(const data::Record& record) { record_ = text_of(record); }
  /// Never while the one before is being written. It does not block.
  [[nodiscard]] bool checkpoint_is_due();
  /// Waits for the one before, and writes in the background.
  void start_checkpoint(Snapshot snapshot, Progress progress);
  /// Waits for it, and returns why it is not on disk, or nothing.
  [[nodiscard]] std::string finish_checkpoint();
  /// The last snapshot, for its memory; empty while it is being written.
  [[nodiscard]] Snapshot take_spare() { return writing_.valid() ? Snapshot() : std::move(snapshot_); }

 private:
  using Time = std::chrono::steady_clock;

  void finish_with_warning();

  const Job& job_;
  RunFolder folder_;
  LogSink log_;
  std::string record_;
  bool is_leader_ = false;
  Time::time_point saved_at_ = Time::now();
  Snapshot snapshot_;  // The writer's while it runs.
  std::future<void> writing_;
};

}  // namespace paceline::train
