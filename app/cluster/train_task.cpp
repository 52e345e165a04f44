#include <algorithm>
#include <csignal>
#include <cstring>

#include "app/cluster/cluster.hpp"
#include "app/preflight.hpp"
#include "runtime/control/status_client.hpp"

namespace paceline::app {
namespace {

void require_task_count(const Launch& launch, const train::Job& job) {
  const Options options = train::options_of(job);
  const auto shards = job.cluster.colocate ? 0 : options.shards;
  if (launch.tasks == options.workers + shards) return;
  throw input_error("{} started {} tasks, but the job needs {}: one for each of its {} workers{}", launch.launcher,
                    launch.tasks, options.workers + shards, options.workers,
                    shards == 0 ? "" : fmt::format(" and {} shards", shards));
}

class Task {
 public:
  Task(Launch launch, const TrainArguments& arguments, const train::Job& job)
      : launch_(std::move(launch)), arguments_(arguments), job_(job) {}

  int run() {
    RendezvousEntry entry;
    try {
      if (launch_.task == 0) run_ = prepare_run(arguments_, job_, console_);
      if (run_) entry.folder = std::filesystem::absolute(run_->folder.path()).string();
    } catch (const Error& error) {
      entry.error = error.what();
    }
    roles_.catch_signals({SIGINT, SIGTERM, SIGHUP, SIGXCPU}, [this](int number) { on_signal(number); });
    roles_.spawn(take_part(entry));
    const auto failure = roles_.run();
    // The last coordinator has seen the others end.
    const bool reports = folder_ && std::filesystem::exists(folder_->process_list())
                             ? is_coordinator_in(folder_->process_list())
                             : run_.has_value();
    if (const auto folder = run_ ? run_->folder : folder_; reports && folder)
      write_report(*folder, job_, console_.log());
    const auto remedy = folder_ ? "; " + how_to_resume(arguments_.program, *folder_) : "";
    if (signal_ != 0) {
      if (launch_.task == 0)
        console_.warning(fmt::format("stopped by signal {} ({}){}", signal_, ::strsignal(signal_), remedy));
      return status_signal_base + signal_;
    }
    if (failure && (failure->kind() == Error::Kind::input || failure->outcome() == Error::Outcome::evicted))
      throw Error(*failure);
    if (failure) throw running_error("{}{}", without_advice(*failure), remedy);
    // A signal may have stopped the job through another task.
    if (reports && folder_ && !folder_->is_finished()) {
      throw running_error("the job ended before it was done{}", remedy);
    }
    return status_done;
  }

 private:
  awaitable<void> take_part(RendezvousEntry entry) {
    try {
      const Site site = site_of(job_);
      const Options options = train::options_of(job_);
      const TaskPlace place = co_await find_tasks(roles_, launch_, site, options, entry);
      start_roles(place);
    } catch (const std::exception&) {
      roles_.give_up(std::current_exception());
    }
  }

  void start_roles(const TaskPlace& place) {
    const auto& folder = folder_.emplace(place.folder);
    options_ = place.options;
    Options options = options_in(folder, job_, place.options);
    for (options.rank = place.turn; options.rank < options.shards; options.rank += launch_.tasks) {
      announce("shard", options);
      roles_.start_shard(options);
    }
    if (!job_.cluster.colocate && place.turn < options.shards) return;
    options.rank = launch_.task - (job_.cluster.colocate ? 0 : place.shards_before);
    announce("worker", options);
    roles_.start_worker(job_, options, folder);
  }

  void announce(std::string_view role, const Options& options) {
    console_.line(fmt::format("task {} is {} {}, and reaches the coordinator at {}", launch_.task, role, options.rank,
                              options.coordinator));
  }

  // The launcher sets the real deadline, with SIGKILL.
  void on_signal(int number) {
    if (signal_ != 0) return;
    signal_ = number;
    if (!folder_) return roles_.give_up();
    try {
      options_ = aimed_at_training(folder_->path(), options_);  // The coordinator may have moved.
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job has not started, or is over.
    }
    roles_.stop_job(options_);
    roles_.die_after(std::chrono::duration<double>(job_.checkpoint.grace_seconds) + save_time, number);
  }

  Launch launch_;
  const TrainArguments& arguments_;
  const train::Job& job_;
  Console console_;
  Roles roles_{console_.sink()};
  std::optional<Run> run_;  // On task 0.
  std::optional<train::RunFolder> folder_;
  Options options_;
  int signal_ = 0;
};

}  // namespace

int train_as_task(const Launch& launch, const TrainArguments& arguments, const train::Job& job) {
  require_task_count(launch, job);
  return Task(launch, arguments, job).run();
}

}  // namespace paceline::app
