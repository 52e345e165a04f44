#include "app/roles.hpp"

#include <cmath>
#include <csignal>

#include <boost/asio/co_spawn.hpp>

#include "app/commands.hpp"
#include "report/report.hpp"
#include "runtime/control/status_client.hpp"

namespace paceline::app {
namespace {

namespace asio = boost::asio;

// How long a worker that has failed is given to end its pass, and a checkpoint that it is writing.
constexpr std::chrono::seconds last_pass_time{2};

std::string quality_of(const train::Metrics& metrics) {
  if (metrics.objective < 0) return fmt::format("test accuracy {:.2f}%", 100 * metrics.test_accuracy);
  const auto test = metrics.test_loss < 0 ? "" : fmt::format(", test RMSE {:.4f}", std::sqrt(metrics.test_loss));
  return fmt::format("objective {:.6g}{}", metrics.objective, test);
}

awaitable<void> coordinate(Options options, CoordinatorHooks hooks) {
  const Environment environment = co_await host_environment(options);
  co_await run_coordinator_in_folder(environment, options, hooks);
}

awaitable<void> serve_late(Options options, std::weak_ptr<Role>& role) {
  const Environment environment = co_await host_environment(options);
  co_await run_shard(environment, options, {}, &role);
}

// If the job has failed, the worker beside it says so.
awaitable<void> serve_as_spare(Options options) try {
  co_await run_shard(options);
} catch (const Error&) {  // NOLINT(bugprone-empty-catch)
}

}  // namespace

Options options_in(const train::RunFolder& folder, const train::Job& job, Options options) {
  if (job.log.events) options.run_folder = folder.path();
  options.process_list = folder.process_list();
  return options;
}

void write_report(const train::RunFolder& folder, const train::Job& job, const LogSink& log) {
  std::error_code counts_as_some;
  if (!job.log.events || std::filesystem::is_empty(folder.path() / "events", counts_as_some)) return;
  std::signal(SIGINT, [](int number) { std::_Exit(status_signal_base + number); });
  std::signal(SIGXFSZ, SIG_IGN);
  report_on_run(folder.path(), job.log.trace, log);
}

Roles::Roles(ChildMessageSink sink) : sink_(std::move(sink)) {
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on a file's size is then an error like a full disk.
}

LogSink Roles::log() const {
  return [sink = sink_](Severity severity, std::string_view text) {
    sink(severity == Severity::warning ? ChildMessage::warning : ChildMessage::line, text);
  };
}

void Roles::start_coordinator(Options options, std::optional<train::RunFolder> folder, OnListening on_listening) {
  options.log = log();
  if (folder) options.process_list = folder->process_list();
  const auto on_change = [this](const Status& /*status*/) { sink_(ChildMessage::started, ""); };
  spawn(coordinate(
      options,
      {.on_listening = std::move(on_listening), .on_change = on_change, .workers_can_save = folder.has_value()}));
}

void Roles::start_shard(Options options) {
  options.log = log();
  spawn(run_shard(options));
}

void Roles::start_late_shard(Options options) {
  options.log = log();
  options.shard_threads = 1;
  spawn(serve_late(options, late_shard_));
}

void Roles::leave_job() {
  requests_.leaves = true;
  if (const auto shard = late_shard_.lock()) ask_to_leave(*shard);
}

void Roles::hand_over() {
  requests_.leaves = hands_over_ = true;
  if (!worker_runs_) loop_.stop();
}

void Roles::start_worker(const train::Job& job, Options options, const train::RunFolder& folder,
                         const train::Setbacks& setbacks) {
  options.log = log();
  if (options.rank != Options::next_rank)
    options.start_shard = [this](const Options& spare) { spawn(serve_as_spare(spare)); };
  requests_.before_start = setbacks;
  epochs_ = job.train.epochs;
  worker_runs_ = true;
  ++running_;
  asio::co_spawn(loop_, train::run_training_worker(job, options, folder, *this, requests_),
                 [this](const std::exception_ptr& failure) {
                   note(failure);
                   // After a failure, its links are still telling the others why.
                   if (!failure && std::exchange(worker_runs_, false)) count_down();
                   if (failure) on_failure(failure);
                   if (hands_over_) loop_.stop();
                 });
}

void Roles::stop_job(const Options& options) {
  if (worker_runs_) requests_.stop();
  asio::co_spawn(loop_, ask_to_stop(options), [](const std::exception_ptr& /*it_has_ended_already*/) {});
}

void Roles::on_failure(const std::exception_ptr& failure) {
  const bool both_ended = last_pass_.expiry() != asio::steady_timer::time_point();
  note(failure);
  last_pass_.expires_after(both_ended ? std::chrono::seconds(0) : last_pass_time);
  last_pass_.async_wait([this](const boost::system::error_code& cancelled) {
    if (!cancelled && std::exchange(worker_runs_, false)) count_down();
  });
}

void Roles::spawn(awaitable<void> work) {
  ++running_;
  asio::co_spawn(loop_, std::move(work), [this](const std::exception_ptr& failure) {
    note(failure);
    count_down();
  });
}

// At once, since another role on this loop may go on waiting for the one that failed.
void Roles::note(const std::exception_ptr& failure) {
  if (!failure || failure_) return;
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    failure_ = error;
  } catch (const std::exception& error) {
    failure_ = Error(error.what());
  }
  if (failure_->outcome() == Error::Outcome::evicted) return;  // That is no failure of the job.
  if (failure_->outcome() == Error::Outcome::resumable)
    return sink_(ChildMessage::resumable_failure, without_advice(*failure_));
  sink_(failure_->kind() == Error::Kind::input ? ChildMessage::bad_input : ChildMessage::failure, failure_->what());
}

void Roles::count_down() {
  if (--running_ == 0) loop_.stop();
}

void Roles::catch_signals(std::initializer_list<int> numbers, std::function<void(int)> react) {
  for (const int number : numbers) {
    if (number != SIGHUP || std::signal(number, SIG_IGN) != SIG_IGN) signals_.add(number);
  }
  react_ = std::move(react);
  await_signal();
}

void Roles::await_signal() {
  signals_.async_wait([this](const boost::system::error_code& cancelled, int number) {
    if (cancelled) return;
    std::signal(SIGPIPE, SIG_IGN);  // The same signal may have ended whoever reads our output.
    react_(number);
    await_signal();
  });
}

void Roles::die_after(std::chrono::duration<double> delay, int number) {
  doom_.expires_after(std::chrono::duration_cast<asio::steady_timer::duration>(delay));
  doom_.async_wait([number](const boost::system::error_code& spared) {
    if (spared) return;
    std::signal(number, SIG_DFL);
    std::raise(number);
    std::_Exit(status_signal_base + number);  // A container's first process outlives that.
  });
}

std::optional<Error> Roles::run() {
  loop_.run();
  return failure_;
}

void Roles::on_progress(const train::Metrics& now) {
  const double seconds_left = std::max(0.0, now.train_seconds * (epochs_ / now.epoch - 1));
  const auto loss = now.train_loss < 0 ? "" : fmt::format("loss {:.4f}  ", now.train_loss);
  sink_(ChildMessage::progress,
        fmt::format("{} {} epoch {:.2f}  {}{:.0f} samples/s  {:.0f} s left", now.samples, now.epoch / epochs_,
                    now.epoch, loss, now.samples_per_second(), seconds_left));
}

void Roles::on_evaluation(const train::Metrics& now) {
  const auto loss = now.objective >= 0 ? "" : fmt::format("train loss {:.4f}, ", now.train_loss);
  sink_(ChildMessage::line,
        fmt::format("epoch {:g}/{:g}: {}{}, {:.1f} s", now.epoch, epochs_, loss, quality_of(now), now.train_seconds));
}

void Roles::on_summary(const train::Summary& summary) {
  sink_(ChildMessage::line,
        fmt::format("done: {}, {:.0f} samples/s, workers waited {:.0f}% of the time", quality_of(summary.last),
                    summary.last.samples_per_second(), 100 * summary.wait_fraction));
}

}  // namespace paceline::app
