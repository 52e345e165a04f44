#include "app/commands.hpp"
#include "app/console.hpp"
#include "app/roles.hpp"

namespace paceline::app {

int serve_command(const ServeArguments& arguments) {
  Options options{.workers = arguments.workers,
                  .min_workers = arguments.min_workers,
                  .shards = arguments.shards,
                  .replicas = arguments.replicas,
                  .shard_threads = arguments.shard_threads,
                  .job = arguments.job,
                  .transport = transport_called(arguments.transport),
                  .encryption = encryption_called(arguments.encryption),
                  .address = arguments.address,
                  .advertise = arguments.advertise,
                  .timeouts = {.join = train::milliseconds_in(arguments.join_seconds),
                               .wait = train::milliseconds_in(arguments.wait_seconds)},
                  .run_folder = arguments.out,
                  .trace = arguments.trace,
                  .metrics = arguments.metrics,
                  .plugins = {arguments.plugins.begin(), arguments.plugins.end()}};
  const auto local_shards = arguments.local_shards.value_or(arguments.shards);
  if (local_shards > arguments.shards) {
    throw input_error("--local-shards is {}, but the job has {} shards", local_shards, arguments.shards);
  }
  if (options.transport != Transport::automatic) (void)require_transport(options.transport);

  Console console;
  Roles roles(console.sink());
  if (arguments.shard) {
    options.coordinator = arguments.coordinator;
    options.rank = *arguments.shard;
    roles.start_shard(options);
  } else {
    options.coordinator = arguments.address;
    roles.start_coordinator(options, std::nullopt, [&](const std::string& address) {
      console.line(fmt::format("the coordinator listens on {}", address));
      options.coordinator = address;
      options.address = Advertising(options).beside(address);
      for (; options.rank < local_shards; ++options.rank) roles.start_shard(options);
    });
  }
  if (const auto failure = roles.run()) throw Error(*failure);
  console.line("the last worker has left");
  return status_done;
}

}  // namespace paceline::app
