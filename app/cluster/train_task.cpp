#include <algorithm>
#include <csignal>
#include <cstring>

#include "app/cluster/cluster.hpp"
#include "app/preflight.hpp"
#include "runtime/control/status_client.hpp"
#include "train/job/job_file.hpp"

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
  Task(Launch launch, TrainArguments arguments, const train::Job& job)
      : launch_(std::move(launch)), arguments_(std::move(arguments)), job_(job) {}

  int run() {
    const bool is_pod = !launch_.pods.empty();
    roles_.spawn(is_pod ? take_part_as_pod() : take_part(prepare(), site_of(job_)));
    roles_.catch_signals({SIGINT, SIGTERM, SIGHUP, SIGXCPU}, [this](int number) { on_signal(number); });
    const auto failure = roles_.run();
    if (hands_over_) return status_signal_base + signal_;
    // The last coordinator has seen the others end.
    const bool reports = folder_ && std::filesystem::exists(folder_->process_list())
                             ? is_coordinator_in(folder_->process_list())
                             : run_.has_value();
    if (const auto folder = run_ ? run_->folder : folder_; reports && folder)
      write_report(*folder, job_, console_.log());
    if (is_pod && is_done()) return status_done;
    const auto remedy = folder_ && !is_pod ? "; " + how_to_resume(arguments_.program, *folder_) : "";
    if (signal_ != 0) {
      if (launch_.task == 0)
        console_.warning(fmt::format("stopped by signal {} ({}){}", signal_, ::strsignal(signal_), remedy));
      return status_signal_base + signal_;
    }
    if (failure && (failure->kind() == Error::Kind::input || failure->outcome() == Error::Outcome::evicted))
      throw Error(*failure);
    if (failure) throw running_error("{}{}", without_advice(*failure), remedy);
    // A signal may have stopped the job through another task. A pod that ends well is never replaced.
    if (is_pod || (reports && folder_ && !folder_->is_finished())) {
      throw running_error("the job ended before it was done{}", remedy);
    }
    return status_done;
  }

 private:
  RendezvousEntry prepare() try {
    if (launch_.task != 0) return {};
    run_ = prepare_run(arguments_, job_, console_);
    return {.folder = std::filesystem::absolute(run_->folder.path()).string()};
  } catch (const Error& error) {
    return {.error = error.what()};
  }

  awaitable<void> take_part(RendezvousEntry entry, Site site) {
    try {
      const Options options = train::options_of(job_);
      const TaskPlace place = co_await find_tasks(roles_, launch_, site, options, entry, pod_);
      start_roles(place);
    } catch (const std::exception&) {
      roles_.give_up(std::current_exception());
    }
  }

  awaitable<void> take_part_as_pod() {
    try {
      Site site = site_of(job_);
      options_ = train::options_of(job_);
      options_.job = launch_.key;
      options_.log = roles_.log();
      pod_ = &Pod::open(launch_, options_);
      const std::function<bool()> is_moot = [this] { return is_done(); };
      const auto found = co_await pod_->find_job(options_, is_moot);
      if (!found) co_return console_.line(fmt::format("the run in {} has finished", arguments_.out));
      if (found->has_started) co_return replace_pod(found->coordinator);
      if (launch_.task != 0) site.coordinator = found->coordinator;
      // Every pod has the same command, the first time too.
      arguments_.resume = arguments_.resume && std::filesystem::exists(train::RunFolder(arguments_.out).job_file());
      const RendezvousEntry entry = prepare();
      co_await take_part(entry, site);
    } catch (const std::exception&) {
      roles_.give_up(std::current_exception());
    }
  }

  // A finished run of other settings is for the first pod to resume or refuse. That removes the summary before it
  // changes the job file, so this reads them the other way round.
  [[nodiscard]] bool is_done() const {
    const train::RunFolder folder(arguments_.out);
    if (folder_ || !folder.is_finished()) return folder.is_finished();
    train::Job saved = train::load_job(folder.job_file());
    saved.cluster = job_.cluster;
    return arguments_.resume && train::job_text(saved) == train::job_text(job_) && folder.is_finished();
  }

  // Pods take their shards in order. The run's job file counts, whatever has become of ours.
  void replace_pod(const std::string& coordinator) {
    const auto& folder = folder_.emplace(train::RunFolder::existing(arguments_.out));
    const train::Job job = train::load_job(folder.job_file());
    options_ = options_in(folder, job, train::options_of(job));
    options_.job = launch_.key;
    options_.coordinator = coordinator;
    options_.rank = Options::next_rank;
    if (!job.cluster.interface.empty()) options_.address = address_on(job.cluster.interface);
    pod_->announce(options_);
    console_.line(fmt::format("pod {} joins the running job at {}", launch_.task, coordinator));
    if (launch_.task < options_.shards) roles_.start_late_shard(options_);
    if (job.cluster.colocate || launch_.task >= options_.shards) roles_.start_worker(job, options_, folder);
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
    pod_ != nullptr&& number == SIGTERM ? roles_.spawn(hand_over_or_save()) : save_and_stop();
  }

  awaitable<void> hand_over_or_save() {
    hands_over_ = co_await pod_->can_hand_over(options_);
    console_.line(fmt::format("pod {} is terminating, {}", launch_.task,
                              hands_over_ ? "and the job goes on without it" : "so the job saves and stops"));
    if (!hands_over_) co_return save_and_stop();
    roles_.hand_over();
    roles_.die_after(std::chrono::duration<double>(job_.checkpoint.grace_seconds), signal_);
  }

  void save_and_stop() {
    try {
      if (folder_) options_ = aimed_at_training(folder_->path(), options_);  // The coordinator may have moved.
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job has not started, or is over.
    }
    roles_.stop_job(options_);
    roles_.die_after(std::chrono::duration<double>(job_.checkpoint.grace_seconds) + save_time, signal_);
  }

  Launch launch_;
  TrainArguments arguments_;
  const train::Job& job_;
  Console console_;
  Roles roles_{console_.sink()};
  std::optional<Run> run_;  // On task 0.
  std::optional<train::RunFolder> folder_;
  Options options_;
  Pod* pod_ = nullptr;
  int signal_ = 0;
  bool hands_over_ = false;
};

}  // namespace

int train_as_task(const Launch& launch, const TrainArguments& arguments, const train::Job& job) {
  require_task_count(launch, job);
  if (!launch.pods.empty() && arguments.out.empty())
    throw input_error("pods need --out, a folder on a volume that all of them share");
  return Task(launch, arguments, job).run();
}

}  // namespace paceline::app
