// The commands that reach a job from outside: join and status.

#include <csignal>

#include <fmt/format.h>

#include "app/cluster/muster.hpp"
#include "app/commands.hpp"
#include "app/console.hpp"
#include "app/roles.hpp"
#include "runtime/visit.hpp"
#include "train/job/job_file.hpp"
#include "transport/interfaces.hpp"

namespace paceline::app {
namespace {

// A job that is running answers at once, so there is nothing to wait for.
Options aimed_at(const train::RunFolder& folder, Options options) {
  if (folder.is_finished()) throw input_error("the run in {} has finished", folder.path().string());
  const auto [coordinator, job] = folder.coordinator();
  Address address = Address::parse(coordinator.address);
  if (address.is_wildcard()) address.host = coordinator.host == host_name() ? "127.0.0.1" : coordinator.host;
  if (coordinator.host != host_name() && address.is_numeric() && is_loopback(address.host)) {
    throw input_error("that job runs on {} and listens on loopback; start it with cluster.interface to let others in",
                      coordinator.host);
  }
  options.coordinator = address.text();
  options.job = job;
  options.timeouts.join = {};
  return options;
}

awaitable<void> show_status(Options options, Console& console) {
  const Status status = co_await ask_status(options);
  for (const auto& line : lines_of(status)) console.line(line);
}

// Before it has entered, there is nothing to leave.
awaitable<void> join_if_running(Roles& roles, train::Job job, Options options, train::RunFolder folder) {
  (void)co_await ask_status(options);
  options.timeouts.join = train::options_of(job).timeouts.join;
  roles.start_worker(job, options, folder);
}

}  // namespace

int status_command(const std::string& place) {
  Options options{.coordinator = place, .timeouts = {.join = {}}};
  if (std::filesystem::is_directory(place) || place.find(':') == std::string::npos) {
    options = aimed_at(train::RunFolder::existing(place), options);
  }
  Console console;
  Roles roles(console.sink());
  roles.spawn(show_status(options, console));
  if (const auto failure = roles.run()) throw Error(*failure);
  return status_done;
}

int join_command(const JoinArguments& arguments) {
  const auto folder = train::RunFolder::existing(arguments.run);
  const train::Job job = train::load_job(folder.job_file(), arguments.overrides);
  Options options = aimed_at(folder, options_in(folder, job, train::options_of(job)));
  options.rank = Options::next_rank;
  if (!job.cluster.interface.empty()) options.address = address_on(job.cluster.interface);

  Console console;
  Roles roles(console.sink());
  int signal = 0;
  roles.catch_signals({SIGINT, SIGTERM, SIGHUP}, [&](int number) {
    roles.leave_job();
    if (std::exchange(signal, number) == 0) {
      roles.die_after(std::chrono::duration<double>(job.checkpoint.grace_seconds), number);
    }
  });
  console.line(fmt::format("joining the job at {}; Ctrl-C leaves it running", options.coordinator));
  roles.spawn(join_if_running(roles, job, options, folder));
  if (const auto failure = roles.run()) throw Error(*failure);
  console.line(signal != 0 ? "left the job" : "the job has ended");
  return signal != 0 ? status_signal_base + signal : status_done;
}

}  // namespace paceline::app
