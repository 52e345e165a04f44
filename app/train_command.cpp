#include <cstring>

#include "app/cluster/cluster.hpp"
#include "app/launcher.hpp"
#include "app/preflight.hpp"
#include "app/roles.hpp"
#include "models/device_choice.hpp"
#include "train/checkpoints.hpp"
#include "train/job/job_file.hpp"
#include "train/problem.hpp"

namespace paceline::app {
namespace {

// From one checkpoint. Beyond it, whatever kills the process will surely do so again.
constexpr int max_restarts = 5;

std::string free_address(const train::Job& job) {
  const Site site = site_of(job);
  auto address = listening_address(site, true);
  train::blaming(site.coordinator.empty() ? "cluster.address" : "cluster.coordinator", [&] { try_to_listen(address); });
  return address;
}

// A job on one machine needs no home to keep a secret in: its processes inherit one.
void provide_a_secret(Console& console) {
  const char* given = std::getenv(secret_variable);
  try {
    if (given == nullptr || *given == '\0') (void)private_folder();
  } catch (const Error&) {
    console.line("there is no home folder to keep a secret in, so join and status cannot reach this job");
    ::setenv(secret_variable, Secret::random_text().c_str(), 1);
  }
  (void)Secret::of_user();
}

int launch_until_done(const TrainArguments& arguments, const train::Job& job, const Run& run,
                      const std::string& address, Console& console) {
  const auto remedy = how_to_resume(arguments.program, run.folder);
  std::uint64_t started_at = 0;
  train::Setbacks setbacks = run.setbacks;
  for (int restarts = 1;; ++restarts) {
    const auto ending = Launcher(arguments.program, job, run.folder, address, setbacks, console).run();
    const bool finished = run.folder.is_finished();
    if (ending.signal != 0) {
      console.warning(fmt::format("stopped by signal {} ({}); {}", ending.signal, ::strsignal(ending.signal),
                                  finished ? "the run was complete" : remedy));
      return status_signal_base + ending.signal;
    }
    if (finished) return status_done;
    const Error failure = ending.failure.value_or(Error("every worker left before the job was done"));
    if (failure.kind() == Error::Kind::input) throw Error(failure);
    if (!ending.may_start_again) throw running_error("{}; {}", failure.what(), remedy);

    const auto saved = newest_checkpoint(run.folder, console.log());
    const auto samples = saved ? saved->samples() : 0;
    if (std::exchange(started_at, samples) != samples) restarts = 1;
    if (restarts > max_restarts) {
      throw running_error("{}, after {} restarts that came no further; see whether memory runs out; {}", failure.what(),
                          max_restarts, remedy);
    }
    const auto redone = std::max(ending.samples, samples) - samples;
    setbacks = ending.setbacks;
    if (saved) setbacks.raise_to(saved->progress.total.setbacks);
    setbacks.samples_redone += redone;
    console.warning(fmt::format("{}; starting again from {}, so about {} samples are redone", failure.what(),
                                saved ? fmt::format("the checkpoint at {} samples", samples) : "the beginning",
                                redone));
  }
}

int train_here(const TrainArguments& arguments, const train::Job& job) {
  Console console;
  provide_a_secret(console);
  const auto address = free_address(job);
  // Under a launcher only the workers can tell, since a shard's host needs no GPU.
  if (job.model.device == "cuda") train::blaming("model.device", models::require_gpu);
  const Run run = prepare_run(arguments, job, console);
  try {
    const int status = launch_until_done(arguments, job, run, address, console);
    write_report(run.folder, job, console.log());
    return status;
  } catch (const Error&) {
    write_report(run.folder, job, {});  // The cause is what the user needs to read.
    throw;
  }
}

// A resumed run keeps its optimizer, unless the job names one.
train::Job job_of(const TrainArguments& arguments) {
  auto overrides = arguments.overrides;
  if (arguments.trace) overrides.emplace_back("log.trace=true");
  train::Job job = train::load_job(arguments.job_file, overrides);
  const auto of_run = train::RunFolder(arguments.out).job_file();
  std::error_code shows_later;
  if (!arguments.resume || !job.optimizer.is_unnamed || !std::filesystem::exists(of_run, shows_later)) return job;
  overrides.push_back("optimizer.name=" + train::load_job(of_run).optimizer.name);
  return train::load_job(arguments.job_file, overrides);
}

}  // namespace

int train_command(const TrainArguments& arguments) {
  if (arguments.resume && arguments.out.empty()) throw input_error("--resume needs --out, the folder of the run");
  if (arguments.job_file.empty()) throw input_error("JOB is empty; give the path of a job file");
  const train::Job job = job_of(arguments);
  const auto launch = detect_launch();
  return launch ? train_as_task(*launch, arguments, job) : train_here(arguments, job);
}

}  // namespace paceline::app
