// One process of a job that the local launcher started.

#include <unistd.h>

#include <climits>

#include "app/commands.hpp"
#include "app/console.hpp"
#include "app/launcher.hpp"
#include "app/roles.hpp"
#include "base/system.hpp"
#include "train/job/job_file.hpp"

namespace paceline::app {
namespace {

// A SIGTERM to the whole group reaches the launcher too, which answers well within this by having the job saved.
constexpr std::chrono::seconds launchers_time{1};

// The pipe never blocks, and takes a line whole or not at all: a launcher that is not reading must not stall the job.
void tell_launcher(ChildMessage kind, std::string_view text) {
  const auto line = fmt::format("{}{}\n", static_cast<char>(kind), printable(text.substr(0, PIPE_BUF - 2)));
  [[maybe_unused]] const auto written = ::write(message_descriptor, line.data(), line.size());
}

int run_role(const RoleArguments& arguments) {
  const train::RunFolder folder(arguments.folder);
  const train::Job job = train::load_job(folder.job_file());
  Options options = options_in(folder, job, train::options_of(job));
  options.coordinator = arguments.coordinator;
  options.job = arguments.job_name;
  options.rank = arguments.rank;
  if (const auto address = Address::parse(options.coordinator); address.is_wildcard()) options.address = address.host;

  Roles roles(tell_launcher);
  bool stopping = false;
  roles.catch_signals({SIGTERM, SIGXCPU, stop_signal}, [&](int number) {
    if (number == SIGXCPU) {
      ::kill(arguments.launcher, number);  // Which has the job saved.
    } else if (number == stop_signal) {
      stopping = true;
      roles.spare();
      if (arguments.role != "shard") roles.stop_job(options);
    } else if (!stopping) {
      roles.die_after(launchers_time, number);
    }
  });
  if (arguments.role == "coordinator") {
    roles.start_coordinator(options, folder, [&](const std::string& address) {
      options.coordinator = address;
      tell_launcher(ChildMessage::listening, address);
    });
  } else if (arguments.role == "shard") {
    roles.start_shard(options);
  } else {
    roles.start_worker(job, options, folder, arguments.setbacks);
    // On the worker's loop, which has little else to do.
    for (; job.cluster.colocate && options.rank < options.shards; options.rank += options.workers) {
      roles.start_shard(options);
    }
  }
  return roles.run() ? status_failed : status_done;
}

}  // namespace

int role_command(const RoleArguments& arguments) {
  end_with_parent(arguments.launcher);
  try {
    return run_role(arguments);
  } catch (const std::exception& error) {
    tell_launcher(ChildMessage::failure, fmt::format("{} {}: {}", arguments.role, arguments.rank, error.what()));
    return status_failed;
  }
}

}  // namespace paceline::app
