// The commands that reach a job from outside: join and status.

#include <csignal>

#include <fmt/format.h>

#include "app/cluster/rendezvous.hpp"
#include "app/commands.hpp"
#include "app/console.hpp"
#include "app/roles.hpp"
#include "runtime/control/status_client.hpp"
#include "train/job/job_file.hpp"

namespace paceline::app {
namespace {

awaitable<void> show_status(std::string place, Console& console) {
  const auto lines = co_await status_table(place);
  for (const auto& line : lines) console.line(line);
}

// Before it has entered, there is nothing to leave.
awaitable<void> join_if_running(Roles& roles, train::Job job, Options options, train::RunFolder folder, bool is_shard) {
  (void)co_await ask_status(options);
  options.timeouts.join = train::options_of(job).timeouts.join;
  is_shard ? roles.start_late_shard(options) : roles.start_worker(job, options, folder);
}

}  // namespace

int status_command(const std::string& place) {
  Console console;
  Roles roles(console.sink());
  roles.spawn(show_status(place, console));
  if (const auto failure = roles.run()) throw Error(*failure);
  return status_done;
}

int join_command(const JoinArguments& arguments) {
  const auto folder = train::RunFolder::existing(arguments.run);
  const train::Job job = train::load_job(folder.job_file(), arguments.overrides);
  Options options = aimed_at_training(folder.path(), options_in(folder, job, train::options_of(job)));
  options.rank = Options::next_rank;
  if (!job.cluster.interface.empty()) options.address = address_on(job.cluster.interface);

  Console console;
  Roles roles(console.sink());
  int signal = 0;
  roles.catch_signals({SIGINT, SIGTERM, SIGHUP, SIGXCPU}, [&](int number) {
    roles.leave_job();
    if (std::exchange(signal, number) == 0) {
      roles.die_after(std::chrono::duration<double>(job.checkpoint.grace_seconds), number);
    }
  });
  console.line(fmt::format("joining the job at {}; Ctrl-C leaves it running", options.coordinator));
  roles.spawn(join_if_running(roles, job, options, folder, arguments.role == "shard"));
  if (const auto failure = roles.run()) throw Error(*failure);
  console.line(signal != 0 ? "left the job" : "the job has ended");
  return signal != 0 ? status_signal_base + signal : status_done;
}

}  // namespace paceline::app
