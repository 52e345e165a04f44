// One process of a job that `paceline train` started.

#include <unistd.h>

#include <climits>

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <fmt/core.h>
#include <paceline/error.hpp>
#include <paceline/servers.hpp>

#include "app/commands.hpp"
#include "app/console.hpp"
#include "app/report.hpp"
#include "train/job/job_file.hpp"
#include "train/training.hpp"

namespace paceline::app {
namespace {

// The pipe never blocks, and takes a line whole or not at all: a launcher that is not reading must not stall the job.
void report(Report kind, std::string_view text) {
  const auto line = fmt::format("{}{}\n", static_cast<char>(kind), printable(text.substr(0, PIPE_BUF - 2)));
  [[maybe_unused]] const auto written = ::write(report_descriptor, line.data(), line.size());
}

class Reporter final : public train::Observer {
 public:
  explicit Reporter(double epochs) : epochs_(epochs) {}

  void on_progress(const train::Metrics& now) override {
    const double seconds_left = std::max(0.0, now.train_seconds * (epochs_ / now.epoch - 1));
    report(Report::progress,
           fmt::format("{} epoch {:.2f}  loss {:.4f}  {:.0f} samples/s  {:.0f} s left", now.epoch / epochs_, now.epoch,
                       now.train_loss, now.samples_per_second(), seconds_left));
  }

  void on_evaluation(const train::Metrics& now) override {
    report(Report::line, fmt::format("epoch {:g}/{:g}: train loss {:.4f}, test accuracy {:.2f}%, {:.1f} s", now.epoch,
                                     epochs_, now.train_loss, 100 * now.test_accuracy, now.train_seconds));
  }

  void on_summary(const train::Summary& summary) override {
    report(
        Report::line,
        fmt::format("done: test accuracy {:.2f}%, {:.0f} samples/s, workers waited {:.0f}% of the time",
                    100 * summary.last.test_accuracy, summary.last.samples_per_second(), 100 * summary.wait_fraction));
  }

 private:
  double epochs_;
};

void report_failure(const RoleArguments& arguments, const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const Error& error) {
    report(error.kind() == Error::Kind::input ? Report::bad_input : Report::failure, error.what());
  } catch (const std::exception& error) {
    report(Report::failure, fmt::format("{} {}: {}", arguments.role, arguments.rank, error.what()));
  }
}

int run_role(const RoleArguments& arguments) {
  const train::RunFolder folder(arguments.folder);
  const train::Job job = train::load_job(folder.job_file());
  Options options = train::options_of(job);
  options.coordinator = arguments.coordinator;
  options.job = arguments.job_name;
  options.log = [](Severity severity, std::string_view text) {
    report(severity == Severity::warning ? Report::warning : Report::line, text);
  };

  Reporter reporter(job.train.epochs);
  boost::asio::io_context loop(1);
  int status = status_done;
  const auto start = [&](std::string_view role, std::uint32_t rank) {
    options.rank = rank;
    if (role != "coordinator") options.event_log = folder.event_log(role, rank);
    const auto on_listening = [rank](const std::string& address) {
      report(Report::listening, fmt::format("{} {}", rank, address));
    };
    auto work = role == "worker"  ? train::run_training_worker(job, options, folder, reporter)
                : role == "shard" ? run_shard(options, on_listening)
                                  : run_coordinator(options, on_listening);
    // At once, since another role on this loop may go on waiting for the one that failed.
    boost::asio::co_spawn(loop, std::move(work), [&](const std::exception_ptr& failure) {
      if (!failure) return;
      report_failure(arguments, failure);
      status = status_failed;
    });
  };
  start(arguments.role, arguments.rank);
  if (arguments.role == "worker" && job.cluster.colocate) {
    // On the worker's loop, which has little else to do.
    for (auto shard = arguments.rank; shard < options.shards; shard += options.workers) start("shard", shard);
  }
  loop.run();
  return status;
}

}  // namespace

int role_command(const RoleArguments& arguments) {
  try {
    return run_role(arguments);
  } catch (const std::exception&) {
    report_failure(arguments, std::current_exception());
    return status_failed;
  }
}

}  // namespace paceline::app
