#pragma once

#include <boost/asio/awaitable.hpp>

#include "train/run_folder.hpp"

namespace paceline::train {

/// Hears how the job goes, on the worker's loop. All but the last come only from the leader: the lowest rank left.
class Observer {
 public:
  /// About ten times a second. `epoch` and `samples` are the job's; the loss is this worker's since the last call.
  virtual void on_progress(const Metrics& metrics) = 0;
  virtual void on_evaluation(const Metrics& metrics) = 0;
  virtual void on_summary(const Summary& summary) = 0;
  /// The job is stopping, and its last checkpoint is being written.
  virtual void on_saving() = 0;
  /// At once, though a pass may keep the worker from returning for as long as it runs.
  virtual void on_failure(const std::exception_ptr& failure) = 0;

 protected:
  ~Observer() = default;
};

/// What its process may ask of a worker. Worker's loop only.
class Requests {
 public:
  /// The whole job saves a checkpoint and ends.
  void stop() {
    stops = true;
    if (on_stop) on_stop();
  }

  bool stops = false;
  bool leaves = false;  ///< This worker goes after its step, and the job goes on.
  std::function<void()> on_stop;
  Setbacks before_start;  ///< Those that the launcher has seen, which no checkpoint may have.
};

/// Is one worker of the job from start to end, or from when it joins if it is late. The job goes on from the folder's
/// newest checkpoint, if there is one. `options.log` may be called on any thread.
boost::asio::awaitable<void> run_training_worker(Job job, Options options, RunFolder folder, Observer& observer,
                                                 Requests& requests);

}  // namespace paceline::train
