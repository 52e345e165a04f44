#pragma once

#include <chrono>
#include <future>

#include <paceline/worker.hpp>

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

  /// For all later checkpoints.
  void set_record(const data::Record& record) { record_ = text_of(record); }
  /// Never while the one before is being written. It does not block.
  [[nodiscard]] bool checkpoint_is_due();
  /// Streams it on the worker's `loop`, while training goes on. The one before must be finished.
  void start_checkpoint(const boost::asio::any_io_executor& loop, Pin pin, const Progress& progress);
  /// Waits for it, and so must not be called on that loop before it is done. If it failed, training can go on.
  void finish_checkpoint();
  /// The job's last. It blocks, and throws Error.
  void write_checkpoint(Snapshot& snapshot, const Progress& progress);
  void warn_of_failure(std::string_view cause) const;

 private:
  using Time = std::chrono::steady_clock;

  [[nodiscard]] std::vector<std::string> texts_of(const Progress& progress) const;

  const Job& job_;
  RunFolder folder_;
  LogSink log_;
  std::string record_;
  bool is_leader_ = false;
  Time::time_point saved_at_ = Time::now();
  std::future<std::string> writing_;  // Why it failed, or nothing.
};

}  // namespace paceline::train
