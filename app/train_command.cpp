#include <cstring>

#include "app/commands.hpp"
#include "app/launcher.hpp"
#include "train/job/job_file.hpp"
#include "train/learner.hpp"
#include "transport/network.hpp"

namespace paceline::app {
namespace {

std::string counted(std::int64_t count, std::string_view thing) {
  if (count == 0) return fmt::format("no {}", thing);
  return fmt::format("{} {}{}", count, thing, count == 1 ? "" : "s");
}

// Finds what is wrong with the input before there is a folder or a process to clean up. Returns the job in a line.
std::string try_out(const train::Job& job) {
  if (const auto transport = train::options_of(job).transport; transport != Transport::automatic) {
    train::blaming(fmt::format("cluster.transport is {}", job.cluster.transport),
                   [&] { return require_transport(transport); });
  }
  train::blaming("cluster.address", [&] {
    boost::asio::io_context loop;
    (void)host_network(loop, {})->listen(Address::parse(job.cluster.address), Transport::tcp, {});
  });
  const train::Learner learner(job, 0);
  return fmt::format("training {} on {} with {} and {}, mode {}, {} samples an epoch", job.model.name, learner.device(),
                     counted(job.cluster.workers, "worker"),
                     counted(train::options_of(job).shards, job.cluster.colocate ? "colocated shard" : "shard"),
                     job.consistency.mode, learner.dataset().train.size());
}

}  // namespace

int train_command(const TrainArguments& arguments) {
  const train::Job job = train::load_job(arguments.job_file, arguments.overrides);
  const auto description = try_out(job);
  const auto folder = train::RunFolder::create(arguments.out, job);

  Console console;
  console.line(description);
  console.line(fmt::format("results go to {}", folder.path().string()));
  const int signal = Launcher(arguments.program, job, folder, console).run();
  if (signal == 0) return status_done;
  console.warning(fmt::format("stopped by signal {} ({}); no model was saved", signal, ::strsignal(signal)));
  return status_signal_base + signal;
}

}  // namespace paceline::app
