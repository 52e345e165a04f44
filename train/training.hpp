#pragma once

#include <boost/asio/awaitable.hpp>

#include "train/run_folder.hpp"

namespace paceline::train {

/// Hears how the job goes, from rank 0 only, on the worker's loop.
class Observer {
 public:
  /// About ten times a second. `epoch` and `samples` are the job's; the loss is this worker's since the last call.
  virtual void on_progress(const Metrics& metrics) = 0;
  virtual void on_evaluation(const Metrics& metrics) = 0;
  virtual void on_summary(const Summary& summary) = 0;

 protected:
  ~Observer() = default;
};

/// Is one worker of the job from start to end. Rank 0 also writes the metrics, the model and the summary.
boost::asio::awaitable<void> run_training_worker(Job job, Options options, RunFolder folder, Observer& observer);

}  // namespace paceline::train
