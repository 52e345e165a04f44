#include "app/preflight.hpp"

#include <sys/file.h>

#include <algorithm>

#include "app/cluster/rendezvous.hpp"
#include "runtime/consistency/plan.hpp"
#include "runtime/consistency/scheduler.hpp"
#include "runtime/wire/role.hpp"
#include "train/checkpoints.hpp"
#include "train/job/stages.hpp"
#include "train/problem.hpp"
#include "train/saved_model.hpp"
#include "train/workloads/workload.hpp"
#include "transport/network.hpp"

namespace paceline::app {
namespace {

std::string counted(std::int64_t count, std::string_view thing) {
  if (count == 0) return fmt::format("no {}", thing);
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : "s");
}

std::string shell_word(std::string_view word) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/._-+:").find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (std::ranges::all_of(word, is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

// Where the file system has no locks, there is no protection.
File lock(const train::RunFolder& folder) {
  File file(::open(folder.path().c_str(), O_RDONLY | O_CLOEXEC));
  if (file && ::flock(file.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw input_error("the run in {} is still going; stop it first, or add to it with paceline join",
                      folder.path().string());
  }
  return file;
}

// A checkpoint of the first release has no record of its data. The run's model, if it has one, has the schema.
data::Dataset resumed_dataset(const train::Job& job, const train::Checkpoint& saved, const train::RunFolder& folder,
                              Console& console) {
  auto settings = train::data_settings(job);
  auto record = saved.record ? saved.record : folder.read_record();
  if (!record) {
    console.warning("this checkpoint is too old to have a record of its data, so changes to that may go unnoticed");
    settings.wishes.layout.is_version_1 = true;
    if (std::filesystem::exists(folder.model_file())) record = {train::SavedModel(folder.model_file()).schema()};
  }
  return train::blaming("cannot resume from " + saved.file.string(),
                        [&] { return train::dataset_of(settings, record, console.log()); });
}

// A job has a problem and its split, or else a workload. Throws Error unless it can go on from `saved`.
struct Inputs {
  Inputs(const train::Job& job, const std::optional<train::Checkpoint>& saved, const train::RunFolder& folder,
         Console& console) {
    if (train::is_workload(job.model.name)) workload = train::make_workload(job, console.log());
    if (saved) require_same_settings(*saved, job);
    if (workload) {
      if (saved) require_same_workload(*saved, *workload);
      console.line(workload->description());
      return;
    }
    problem = std::make_unique<train::Problem>(
        job, saved ? resumed_dataset(job, *saved, folder, console)
                   : train::dataset_of(train::data_settings(job), std::nullopt, console.log()));
    if (saved) require_same_tensors(*saved, problem->parameters);
    split = train::make_split(job, problem->dataset);
    train::review_split(split, problem->dataset, console.log());
  }

  [[nodiscard]] std::size_t epoch_samples() const {
    return problem ? problem->dataset.train.size() : workload->items();
  }

  std::unique_ptr<train::Problem> problem;
  data::Split split;
  std::unique_ptr<train::Workload> workload;
};

// Nothing in the folder changes before the job is known to fit it.
std::string reopen(const train::RunFolder& folder, const train::Job& job,
                   const std::optional<train::Checkpoint>& saved) {
  if (!saved && (folder.is_finished() || std::filesystem::exists(folder.model_file()))) {
    throw input_error("{} has a model but no checkpoint to resume from; start a new run", folder.path().string());
  }
  folder.reopen(job);
  if (!saved) return fmt::format("{} has no checkpoint yet, so the run starts again", folder.path().string());
  return fmt::format("resuming at {} samples, from {}", saved->samples(), saved->file.string());
}

}  // namespace

void require_sound_plans(const train::Job& job) {
  const auto plugins = train::options_of(job).plugins;
  for (const train::Stage& stage : train::stages_of(job)) {
    train::blaming("mode " + stage.mode, [&] { validate(Plan{stage.rule, stage.consistency}); });
    train::blaming("consistency.plugin", [&] { return make_policy(stage.consistency, plugins); });
    const auto is_namesake = [&](const auto& file) {
      return file.filename() == stage.plugin_file.filename() && file != stage.plugin_file;
    };
    if (std::ranges::any_of(plugins, is_namesake)) {
      throw input_error("two plugins are called {}; rename one", stage.mode);
    }
  }
}

Run prepare_run(const TrainArguments& arguments, const train::Job& job, Console& console) {
  require_sound_plans(job);
  const Options options = validated(train::options_of(job));
  if (options.transport != Transport::automatic) {
    train::blaming(fmt::format("cluster.transport is {}", job.cluster.transport),
                   [&] { return require_transport(options.transport, options.rdma); });
  }
  if (!options.metrics.empty()) train::blaming("cluster.metrics", [&] { try_to_listen(options.metrics); });
  Run run{train::RunFolder(arguments.out)};
  std::optional<train::Checkpoint> saved;
  if (arguments.resume) {
    run.lock = lock(train::RunFolder::existing(arguments.out));
    saved = newest_checkpoint(run.folder, console.log());
    if (saved) run.setbacks = saved->progress.total.setbacks;
  }
  const Inputs inputs(job, saved, run.folder, console);
  if (!arguments.resume) {
    run.folder = train::RunFolder::create(arguments.out, job);
    run.lock = lock(run.folder);
  }
  const auto whence = arguments.resume ? reopen(run.folder, job, saved) : "";
  if (inputs.problem) run.folder.write_record(inputs.problem->dataset);
  if (inputs.problem && train::keeps_split(job)) {
    train::save_split(run.folder.split_file(), inputs.split, inputs.problem->dataset);
  }

  console.line(fmt::format("training {} with {} and {}, mode {}, {} samples an epoch", job.model.name,
                           counted(job.cluster.workers, "worker"),
                           counted(options.shards, job.cluster.colocate ? "colocated shard" : "shard"),
                           describe(train::stages_of(job)), inputs.epoch_samples()));
  if (const auto& optimizer = job.optimizer; optimizer.is_unnamed) {
    console.line(fmt::format("the optimizer is {} at a rate of {:g}; optimizer.name chooses another", optimizer.name,
                             optimizer.lr.value_or(0)));
  }
  console.line(fmt::format("results go to {}", run.folder.path().string()));
  if (!whence.empty()) console.line(whence);
  return run;
}

std::string how_to_resume(const std::string& program, const train::RunFolder& folder) {
  return fmt::format("to go on from the last checkpoint, run: {} train {} --out {} --resume", shell_word(program),
                     shell_word(folder.job_file().string()), shell_word(folder.path().string()));
}

}  // namespace paceline::app
