// Every task is a worker and a shard, so that every pair has a link, as in a job.

#include <algorithm>

#include <paceline/worker.hpp>

#include "app/cluster/cluster.hpp"
#include "app/console.hpp"
#include "transport/interfaces.hpp"

namespace paceline::app {
namespace {

constexpr std::size_t cluster_trial_floats = std::size_t{1} << 21;

awaitable<void> test_links(Options options, Console& console) {
  const auto host = host_name();
  Worker worker = co_await Worker::join(options);
  const std::vector<TensorSpec> tensors{{"trial", {cluster_trial_floats}}};
  const Table table = co_await worker.dense("trial", tensors, Add{}, asp());
  std::ranges::fill(table.gradient(0), 1.0F);
  for (std::uint32_t turn = 0; turn < worker.workers(); ++turn) {
    if (turn == worker.rank()) {
      co_await table.push_pull(1);  // The first also opens windows and touches pages.
      const auto start = std::chrono::steady_clock::now();
      co_await table.push_pull(1);
      const double bits = 8.0 * sizeof(float) * cluster_trial_floats;
      console.line(fmt::format("worker {} on {} exchanges {:.0f} Mbit/s each way with the shards", turn, host,
                               bits / seconds(std::chrono::steady_clock::now() - start) / 1e6));
    }
    co_await worker.cut();
  }
  const auto expected = static_cast<float>(2 * worker.workers());
  const bool intact = std::ranges::all_of(table.weights(0), [&](float value) { return value == expected; });
  if (!intact) worker.abort(fmt::format("the trial pushes came back changed on {}", host));
  co_await worker.cut();
  if (worker.rank() == 0) console.line(fmt::format("the links between all {} tasks work", worker.workers()));
  co_await worker.leave();
}

awaitable<void> take_part(Roles& roles, Launch launch, Site site, Console& console) {
  const Options wanted{
      .rank = launch.task, .workers = launch.tasks, .min_workers = launch.tasks, .shards = launch.tasks};
  const RendezvousEntry entry;
  try {
    TaskPlace place = co_await find_tasks(roles, launch, site, wanted, entry);
    place.options.log = roles.log();
    roles.start_shard(place.options);
    roles.spawn(test_links(place.options, console));
  } catch (const std::exception&) {
    roles.give_up(std::current_exception());
  }
}

}  // namespace

int doctor_as_task(const Launch& launch, const DoctorArguments& arguments) {
  Console console;
  Roles roles(console.sink());
  roles.spawn(
      take_part(roles, launch, {.coordinator = arguments.coordinator, .interface = arguments.interface}, console));
  if (const auto failure = roles.run()) throw Error(*failure);
  return status_done;
}

}  // namespace paceline::app
