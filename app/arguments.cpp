// The command line: each subcommand's arguments and help.

#include <CLI/CLI.hpp>
#include <fmt/format.h>
#include <paceline/error.hpp>

#include "app/commands.hpp"
#include "runtime/wire/control.hpp"
#include "train/job/stages.hpp"

namespace paceline::app {
namespace {

void add_overrides(CLI::App* command, std::vector<std::string>& overrides, const std::string& help) {
  command->add_option("--set", overrides, help + "; may be repeated")->type_name("KEY=VALUE")->allow_extra_args(false);
}

CLI::App* add_train(CLI::App& command, TrainArguments& arguments) {
  auto* train = command.add_subcommand("train", "Train the model of a job file, here or under srun or mpirun");
  train->add_option("JOB", arguments.job_file, "The job file, in TOML")->required()->type_name("");
  add_overrides(train, arguments.overrides, "Change a setting of the job file");
  train->add_option("--out", arguments.out, "The run's folder; by default a new one under runs/")->type_name("DIR");
  train->add_flag("--resume", arguments.resume, "Go on from the last checkpoint in --out");
  train->add_flag("--trace", arguments.trace, "Also write trace.json, a timeline for Perfetto");
  train->footer("Example:\n  paceline train conf/fashion-mlp.toml --set cluster.workers=4 --set consistency.mode=ssp");
  return train;
}

CLI::App* add_join(CLI::App& command, JoinArguments& arguments) {
  auto* join = command.add_subcommand("join", "Add a worker or a shard to a running job");
  join->add_option("RUN", arguments.run, "The job's run folder")->required()->type_name("");
  join->add_option("--role", arguments.role)->check(CLI::IsMember({"worker", "shard"}))->capture_default_str();
  add_overrides(join, arguments.overrides, "Change a setting for this process, such as data.path");
  join->footer("Example:\n  paceline join runs/first");
  return join;
}

CLI::App* add_model_user(CLI::App& command, const char* name, const char* help, ModelArguments& arguments) {
  auto* user = command.add_subcommand(name, help);
  user->add_option("MODEL", arguments.model, "A run's folder, or its model.safetensors")->required()->type_name("");
  user->add_option("--device", arguments.device)->check(CLI::IsMember({"auto", "cpu", "cuda"}))->capture_default_str();
  return user;
}

CLI::App* add_eval(CLI::App& command, ModelArguments& arguments) {
  auto* eval = add_model_user(command, "eval", "Measure a saved model's accuracy, for each class too", arguments);
  auto* data =
      eval->add_option("DATA", arguments.data, "Samples with labels; by default the run's test set")->type_name("");
  eval->add_option("--label", arguments.label, "The column of labels, if it is not as in training")->needs(data);
  eval->add_flag("--json", arguments.json, "Print one line of JSON");
  eval->footer("Example:\n  paceline eval runs/first new.csv");
  return eval;
}

CLI::App* add_predict(CLI::App& command, ModelArguments& arguments) {
  auto* predict = add_model_user(command, "predict", "Write a saved model's class for each sample, as CSV", arguments);
  predict->add_option("DATA", arguments.data, "Samples, in any format that train reads")->required()->type_name("");
  predict->add_option("--out", arguments.out, "By default, standard output")->type_name("FILE");
  predict->footer("Example:\n  paceline predict runs/first photos --out classes.csv");
  return predict;
}

CLI::App* add_split(CLI::App& command, SplitArguments& arguments) {
  auto* split = command.add_subcommand("split", "Deal a job's data to its workers, save that, and show the balance");
  split->add_option("JOB", arguments.job_file, "The job file, in TOML")->required()->type_name("");
  add_overrides(split, arguments.overrides, "Change a setting of the job file");
  split->add_option("--out", arguments.out, "What data.sharding can then name")
      ->type_name("FILE")
      ->capture_default_str();
  split->footer("Example:\n  paceline split conf/fashion-mlp.toml --set data.sharding=distribution-aware");
  return split;
}

CLI::App* add_batches(CLI::App& command, BatchesArguments& arguments) {
  auto* batches = command.add_subcommand("batches", "Hold a job's data, and stream batches to workers that have none");
  batches->add_option("JOB", arguments.job_file, "The job file, in TOML")->required()->type_name("");
  add_overrides(batches, arguments.overrides, "Change a setting of the job file");
  batches->add_option("--listen", arguments.listen, "By default a free port of loopback")->type_name("HOST[:PORT]");
  batches->add_option("--certificate", arguments.certificate, "Write the root certificate, for other Flight clients")
      ->type_name("FILE");
  batches->footer("Example:\n  paceline batches conf/fashion-mlp.toml --listen 0.0.0.0:7200");
  return batches;
}

CLI::App* add_report(CLI::App& command, ReportArguments& arguments) {
  auto* report = command.add_subcommand("report", "Make a run's report again, or one with several runs side by side");
  report->add_option("RUN", arguments.runs, "A run's folder; it may still be going")->required()->type_name("");
  report->add_option("--out", arguments.out, "By default RUN/report.html, or comparison.html for several")
      ->type_name("FILE");
  report->add_flag("--trace", arguments.trace, "Also write RUN/trace.json");
  report->footer("Example:\n  paceline report runs/bsp runs/ssp --out both.html");
  return report;
}

CLI::App* add_serve(CLI::App& command, ServeArguments& arguments) {
  auto* serve = command.add_subcommand("serve", "Run a coordinator and shards, for workers that use the library");
  serve->option_defaults()->always_capture_default();
  serve->add_option("--workers", arguments.workers, "How many workers the job starts with");
  serve->add_option("--min-workers", arguments.min_workers, "Fail when an eviction leaves fewer");
  serve->add_option("--shards", arguments.shards, "How many shards the job has");
  serve->add_option("--local-shards", arguments.local_shards, "How many of them, from 0, run here; by default all");
  serve->add_option("--shard-threads", arguments.shard_threads, "Event loops in each shard");
  serve->add_option("--replicas", arguments.replicas,
                    "Copies of each partition; with 0, two if several processes have shards");
  serve->add_option("--address", arguments.address, "Where to listen; by default a free port of loopback")
      ->type_name("HOST[:PORT]");
  serve->add_option("--job", arguments.job, "The name that every role must give")->type_name("NAME");
  serve->add_option("--transport", arguments.transport)
      ->check(CLI::IsMember(std::vector<std::string>(transport_names().begin(), transport_names().end())));
  serve->add_option("--encryption", arguments.encryption, "With auto, for TCP between hosts")
      ->check(CLI::IsMember(std::vector<std::string>(encryption_names().begin(), encryption_names().end())));
  serve->add_option("--advertise", arguments.advertise, "How the others reach this process, if not at --address")
      ->type_name("HOST[:PORT]");
  serve->add_option("--metrics", arguments.metrics, "Where to serve a page for Prometheus")->type_name("HOST:PORT");
  const CLI::Range seconds(1.0, 1e7);
  serve->add_option("--join-seconds", arguments.join_seconds, "How long to wait for all roles")->check(seconds);
  serve->add_option("--wait-seconds", arguments.wait_seconds, "When to evict a stuck worker")->check(seconds);
  serve->add_option("--plugin", arguments.plugins, "A scheduler's library that tables may name; may be repeated")
      ->check(CLI::ExistingFile)
      ->default_str("");
  auto* out = serve->add_option("--out", arguments.out, "The workers' run folder, for event logs and the report")
                  ->type_name("DIR");
  serve->add_flag("--trace", arguments.trace, "Also write trace.json there")->needs(out);
  auto* shard = serve->add_option("--shard", arguments.shard, "Run only this shard, for a coordinator elsewhere");
  auto* coordinator =
      serve->add_option("--coordinator", arguments.coordinator, "Where that is")->type_name("HOST:PORT");
  shard->needs(coordinator);
  coordinator->needs(shard);
  serve->footer("Example:\n  paceline serve --workers 4 --shards 2 --address node1:7100");
  return serve;
}

// CLI11's own would let NaN pass.
CLI::Validator within(double least, double most) {
  return {[=](const std::string& text) {
            const double value = std::strtod(text.c_str(), nullptr);
            return value >= least && value <= most ? "" : fmt::format("{} is not from {:g} to {:g}", text, least, most);
          },
          ""};
}

CLI::App* add_simulate(CLI::App& command, SimulateArguments& arguments) {
  auto* simulate =
      command.add_subcommand("simulate", "Forecast the throughput, waiting and staleness of modes and shard counts");
  simulate->add_option("JOB", arguments.job_file, "A job file, for its cluster, consistency and straggler")
      ->type_name("");
  add_overrides(simulate, arguments.overrides, "Change a setting of the job");
  simulate->add_option("--workers", arguments.workers, fmt::format("Up to {}", max_workers))
      ->check(within(1, max_workers));
  const auto names = train::job_mode_names();
  simulate->add_option("--mode", arguments.modes, "Modes to compare, with commas between")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(CLI::IsMember(std::vector<std::string>(names.begin(), names.end()), CLI::ignore_case));
  simulate->add_option("--shards", arguments.shards, "Shard counts to compare")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(within(1, max_shards));
  auto* run =
      simulate
          ->add_option("--from", arguments.run, "Replay a run's step times; its job and model size are the defaults")
          ->type_name("RUN");
  simulate->add_option("--model-mb", arguments.model_mb, "In millions of bytes; by default 100")->check(within(0, 1e6));
  simulate->option_defaults()->always_capture_default();
  simulate->add_option("--step-ms", arguments.step_ms, "The mean time of a pass")
      ->check(within(1e-3, 1e7))
      ->excludes(run);
  simulate->add_option("--distribution", arguments.distribution, "Of that time")
      ->check(CLI::IsMember({"constant", "exponential", "lognormal"}))
      ->excludes(run);
  simulate->add_option("--spread", arguments.spread, "For lognormal: the deviation over the mean")
      ->check(within(1e-6, 100))
      ->excludes(run);
  simulate->add_option("--link-gbit", arguments.link_gbit, "Of each host")->check(within(1e-6, 1e6));
  simulate->add_option("--latency-us", arguments.latency_us, "One way")->check(within(0, 1e7));
  simulate->add_option("--clocks", arguments.clocks, "Steps for each worker")->check(within(1, 1e9));
  simulate->add_flag("--cancel-late", arguments.cancels_late, "Workers give up a step that could only be dropped");
  simulate->add_flag("--json", arguments.json, "Print a line of JSON for each row");
  simulate->footer("Example:\n  paceline simulate --workers 64 --mode bsp,ssp,allreduce --shards 8,32 --link-gbit 25");
  return simulate;
}

}  // namespace

int run_command_line(int count, char** words) {
  CLI::App command("Paceline trains a model across processes, on a parameter server.", "paceline");
  command.set_version_flag("--version", "paceline " PACELINE_VERSION);
  command.require_subcommand(0, 1);

  TrainArguments training{.program = words[0]};
  auto* train = add_train(command, training);
  JoinArguments joining;
  auto* join = add_join(command, joining);
  ModelArguments applying;
  auto* eval = add_eval(command, applying);
  auto* predict = add_predict(command, applying);
  SplitArguments splitting;
  auto* split = add_split(command, splitting);
  BatchesArguments batching;
  auto* batches = add_batches(command, batching);
  ReportArguments reporting;
  auto* report = add_report(command, reporting);
  ServeArguments serving;
  auto* serve = add_serve(command, serving);

  SimulateArguments simulating;
  auto* simulate = add_simulate(command, simulating);

  std::string place;
  auto* status = command.add_subcommand("status", "Show a running job's members, clocks and waits");
  status->add_option("RUN", place, "The job's run folder, or its coordinator's HOST:PORT")->required()->type_name("");
  status->footer("Example:\n  paceline status runs/first");

  DoctorArguments checking;
  auto* doctor =
      command.add_subcommand("doctor", "Say which transports and devices work here, and how to mend the rest");
  doctor->add_option("--interface", checking.interface, "Under a launcher: as cluster.interface")->type_name("NAME");
  doctor->add_option("--coordinator", checking.coordinator, "Under a launcher: as cluster.coordinator")
      ->type_name("HOST:PORT");
  bool checks_gpu = false;
  doctor->add_flag("--gpu", checks_gpu, "Check a GPU against the CPU, train briefly on it, and time a step");
  doctor->footer("Example, which also tests the links between the tasks:\n  srun -N 4 paceline doctor");

  RoleArguments process;
  auto* role = command.add_subcommand("role")->group("");
  role->add_option("role", process.role)->required()->check(CLI::IsMember({"coordinator", "shard", "worker"}));
  role->add_option("rank", process.rank)->required();
  role->add_option("folder", process.folder)->required();
  role->add_option("coordinator", process.coordinator)->required();
  role->add_option("job", process.job_name)->required();
  role->add_option("launcher", process.launcher)->required();
  role->add_option("shards_lost", process.setbacks.shards_lost);
  role->add_option("coordinators_lost", process.setbacks.coordinators_lost);
  role->add_option("samples_redone", process.setbacks.samples_redone);

  try {
    command.parse(count, words);
  } catch (const CLI::Success& request) {
    return command.exit(request);
  } catch (const CLI::ParseError& error) {
    throw Error(std::string(error.what()) + "; see paceline --help", Error::Kind::input);
  }
  if (*train) return train_command(training);
  if (*join) return join_command(joining);
  if (*eval) return eval_command(applying);
  if (*predict) return predict_command(applying);
  if (*split) return split_command(splitting);
  if (*batches) return batches_command(batching);
  if (*report) return report_command(reporting);
  if (*serve) return serve_command(serving);
  if (*simulate) return simulate_command(simulating);
  if (*status) return status_command(place);
  if (*doctor) return checks_gpu ? gpu_doctor_command() : doctor_command(checking);
  if (*role) return role_command(process);
  std::fputs(command.help().c_str(), stderr);
  return status_bad_input;
}

}  // namespace paceline::app
