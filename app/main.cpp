#include <CLI/CLI.hpp>
#include <paceline/error.hpp>

#include "app/commands.hpp"
#include "app/console.hpp"

namespace paceline::app {
namespace {

int run(int count, char** words) {
  CLI::App command("Paceline trains a model across processes, on a parameter server.", "paceline");
  command.set_version_flag("--version", "paceline " PACELINE_VERSION);
  command.require_subcommand(0, 1);

  TrainArguments training{.program = words[0]};
  auto* train = command.add_subcommand("train", "Train the model of a job file");
  train->add_option("JOB", training.job_file, "The job file, in TOML")->required()->type_name("");
  train->add_option("--set", training.overrides, "Change a setting of the job file; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  train->add_option("--out", training.out, "The run's folder; by default a new one under runs/")->type_name("DIR");
  train->footer("Example:\n  paceline train conf/fashion-mlp.toml --set cluster.workers=4 --set consistency.mode=ssp");

  auto* doctor =
      command.add_subcommand("doctor", "Say which transports and devices work here, and how to mend the rest");

  RoleArguments process;
  auto* role = command.add_subcommand("role")->group("");
  role->add_option("role", process.role)->required()->check(CLI::IsMember({"coordinator", "shard", "worker"}));
  role->add_option("rank", process.rank)->required();
  role->add_option("folder", process.folder)->required();
  role->add_option("coordinator", process.coordinator)->required();
  role->add_option("job", process.job_name)->required();

  try {
    command.parse(count, words);
  } catch (const CLI::Success& request) {
    return command.exit(request);
  } catch (const CLI::ParseError& error) {
    throw Error(std::string(error.what()) + "; see paceline --help", Error::Kind::input);
  }
  if (*train) return train_command(training);
  if (*doctor) return doctor_command();
  if (*role) return role_command(process);
  std::fputs(command.help().c_str(), stderr);
  return status_bad_input;
}

}  // namespace
}  // namespace paceline::app

int main(int count, char** words) {
  using namespace paceline;
  try {
    return app::run(count, words);
  } catch (const Error& error) {
    app::print_problem("error", error.what());
    return error.kind() == Error::Kind::input ? app::status_bad_input : app::status_failed;
  } catch (const std::exception& error) {
    app::print_problem("error", error.what());
    return app::status_failed;
  }
}
