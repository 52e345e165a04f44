#pragma once

#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "app/child_message.hpp"
#include "runtime/control/coordinator.hpp"
#include "runtime/server/shard.hpp"
#include "train/training.hpp"

namespace paceline::app {

/// For the roles of a run.
[[nodiscard]] Options options_in(const train::RunFolder& folder, const train::Job& job, Options options);
/// Once they have ended. Ctrl-C gives it up.
void write_report(const train::RunFolder& folder, const train::Job& job, const LogSink& log);

/// The roles that this process runs, on one loop.
class Roles final : private train::Observer {
 public:
  explicit Roles(ChildMessageSink sink);

  [[nodiscard]] boost::asio::io_context& loop() { return loop_; }
  [[nodiscard]] LogSink log() const;
  /// The worker goes after its step, or a late shard at the next cut, and the job goes on.
  void leave_job();
  /// The worker goes after its step, and run() then returns. Backups and an election replace the other roles.
  void hand_over();

  /// With a folder, it keeps processes.json current, and leaves the report to whoever sees the whole run end.
  void start_coordinator(Options options, std::optional<train::RunFolder> folder, OnListening on_listening);
  void start_shard(Options options);
  void start_late_shard(Options options);
  /// Unless it is late, this process may come to have a shard too.
  void start_worker(const train::Job& job, Options options, const train::RunFolder& folder,
                    const train::Setbacks& setbacks = {});
  /// Anything else that run() is to wait for.
  void spawn(awaitable<void> work);

  /// Has `react` called on the loop for each of these that comes, unless it is SIGHUP under nohup.
  void catch_signals(std::initializer_list<int> numbers, std::function<void(int)> react);
  /// Ends the process by that signal after `delay`, unless this is called again or spare() is.
  void die_after(std::chrono::duration<double> delay, int number);
  void spare() { doom_.cancel(); }
  /// Has run() return now.
  void give_up(const std::exception_ptr& failure = {}) {
    note(failure);
    loop_.stop();
  }
  /// Has the job save a checkpoint and end: through this process's worker, or else through the coordinator.
  void stop_job(const Options& options);

  /// Runs until all have ended, and returns the first failure. Each is also reported as it happens.
  [[nodiscard]] std::optional<Error> run();

 private:
  void on_progress(const train::Metrics& now) override;
  void on_evaluation(const train::Metrics& now) override;
  void on_summary(const train::Summary& summary) override;
  void on_saving() override { sink_(ChildMessage::saving, ""); }
  void on_failure(const std::exception_ptr& failure) override;

  void note(const std::exception_ptr& failure);
  void count_down();
  void await_signal();

  ChildMessageSink sink_;
  // Never destroyed, since that would wait for a worker's pass, which may be the very thing that hangs.
  boost::asio::io_context& loop_ = *new boost::asio::io_context(1);
  boost::asio::signal_set signals_{loop_};
  boost::asio::steady_timer doom_{loop_};
  boost::asio::steady_timer last_pass_{loop_};
  std::function<void(int)> react_;
  train::Requests requests_;
  std::weak_ptr<Role> late_shard_;
  double epochs_ = 0;
  std::size_t running_ = 0;
  bool worker_runs_ = false;
  bool hands_over_ = false;
  std::optional<Error> failure_;
};

}  // namespace paceline::app
