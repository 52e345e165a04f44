#pragma once

#include <boost/asio/thread_pool.hpp>
#include <paceline/worker.hpp>

#include "train/run_writer.hpp"
#include "train/training.hpp"

namespace paceline::train {

using boost::asio::awaitable;
using Time = std::chrono::steady_clock;

[[nodiscard]] inline double seconds_since(Time::time_point start) {
  return std::chrono::duration<double>(Time::now() - start).count();
}

/// What a worker is handed. The references outlive it.
struct WorkerContext {
  Job job;
  Worker& worker;
  LogSink log;
  RunFolder folder;
  Observer& observer;
  Requests& requests;
};

/// What the loops of networks and of sparse workloads share: statuses, the leader's duties, and the job's end.
///
/// Each turn ends in one cut, and what the next turn does follows from that cut alone. So all workers agree, a late one
/// can enter at any cut, and what a lost one left undone is done again.
class TrainingLoop : protected WorkerContext {
 public:
  explicit TrainingLoop(WorkerContext context);
  TrainingLoop(const TrainingLoop&) = delete;
  TrainingLoop& operator=(const TrainingLoop&) = delete;
  virtual ~TrainingLoop() { requests.on_stop = nullptr; }

  awaitable<void> run();

 protected:
  /// Reads the data, declares the tables, and returns the samples of an epoch.
  virtual awaitable<std::size_t> prepare() = 0;
  virtual awaitable<void> take_turn(const JobStatus& all) = 0;
  /// On the compute thread. What it returns is shown to the user.
  virtual std::vector<std::string> write_result(const Snapshot& snapshot) = 0;
  /// On the compute thread, before each checkpoint: writes what only this worker has, if anything.
  virtual void write_part() {}
  /// With only the device and the path from it.
  [[nodiscard]] virtual Summary describe_device() const = 0;

  [[nodiscard]] Share share() const;
  [[nodiscard]] bool is_leader() const { return share().place == 0; }
  [[nodiscard]] bool must_stop() const { return requests.stops || worker.asked_to_stop(); }
  [[nodiscard]] bool is_at_end() const { return stopping_ || progress_.last.samples >= total_samples_; }
  /// Where the next evaluation is due.
  [[nodiscard]] std::uint64_t boundary() const;
  /// With the fields that every kind of job has.
  [[nodiscard]] Metrics metrics_at(std::uint64_t samples) const;

  /// Hands in what has been gathered since the last cut.
  [[nodiscard]] std::string take_status();
  awaitable<void> cut();
  awaitable<Snapshot> take_snapshot();
  /// Returns whether this worker has called for a cut to save a checkpoint at. `saves` is what it returned before.
  bool call_cut_if_due(bool saves);
  /// The cut after steps that began at `start`.
  awaitable<void> end_steps(Time::time_point start, bool saves);
  awaitable<void> report(Metrics metrics);
  /// The leader takes a snapshot in one turn, and says in the next that all is written.
  awaitable<void> conclude();
  /// Returns whether it was time to.
  bool show_progress(std::uint64_t samples, Time::time_point turn_start, double loss);

  RunWriter writer_;
  boost::asio::thread_pool compute_{1};
  std::size_t epoch_samples_ = 0;
  std::uint64_t total_samples_ = 0;
  Progress progress_;
  bool informed_ = false;  // Whether that is the job's.
  WorkerStatus status_;

 private:
  awaitable<void> save();
  awaitable<void> save_own_part();
  /// Of the last cut.
  awaitable<JobStatus> job_status();
  [[nodiscard]] Progress progress_in(const JobStatus& all) const;
  awaitable<void> write_last_files(Snapshot snapshot);
  void record_facts();
  void record_metrics(const Metrics& metrics);
  void mark_checkpoint(const Snapshot& snapshot);
  [[nodiscard]] Summary summarise() const;

  bool stopping_ = false;
  bool has_last_part_ = false;
  std::uint32_t lost_counted_ = 0;
  bool is_late_ = worker.members().empty();
  std::optional<Setbacks> before_start_;  // A late worker cannot tell those from the later ones.
  std::optional<Snapshot> last_snapshot_;
  JobStatus last_status_;  // At its cut.
  Time::time_point shown_at_;
};

[[nodiscard]] std::unique_ptr<TrainingLoop> network_training(WorkerContext context);
[[nodiscard]] std::unique_ptr<TrainingLoop> workload_training(WorkerContext context);

}  // namespace paceline::train
