add_subdirectory(consistency)
add_subdirectory(telemetry)

find_package(nlohmann_json REQUIRED CONFIG)
find_package(PkgConfig REQUIRED)
pkg_check_modules(paceline_xxhash REQUIRED IMPORTED_TARGET libxxhash)

paceline_library(runtime
  SOURCES
    wire/advertising.cpp wire/control.cpp wire/layout.cpp wire/peer.cpp wire/role.cpp wire/role_links.cpp
    wire/row_channel.cpp wire/table_spec.cpp
    partition/chunk_codec.cpp partition/corrector.cpp partition/dense_partition.cpp partition/row_format.cpp
    partition/push_counter.cpp partition/row_store.cpp partition/shard_codec.cpp partition/updater.cpp
    control/barrier_tasks.cpp control/coordinator.cpp control/coordinator_link.cpp
    control/coordinator_members.cpp control/coordinator_takeover.cpp control/council.cpp
    control/election.cpp control/job_state.cpp control/launch.cpp control/metrics.cpp control/placement.cpp
    control/pod.cpp control/rendezvous.cpp control/router.cpp control/running_jobs.cpp control/shard_events.cpp
    control/state_parts.cpp control/state_replicator.cpp control/status_client.cpp
    checkpoint/blocks.cpp checkpoint/chain.cpp checkpoint/draft.cpp checkpoint/file.cpp
    checkpoint/partition_service.cpp checkpoint/transfer.cpp
    collective/group.cpp collective/host_peers.cpp collective/neighbours.cpp
    server/captures.cpp server/replica.cpp server/shard.cpp server/shard_rows.cpp server/shard_table.cpp
    server/shard_table_backup.cpp server/shard_table_replies.cpp server/shard_threads.cpp server/subscriptions.cpp
    subscriber/shard_links.cpp subscriber/subscriber.cpp subscriber/subscriber_role.cpp
    client/barrier.cpp client/blocking.cpp client/blocking_loop.cpp client/butterfly_route.cpp client/declaring.cpp
    client/gossip_route.cpp
    client/gpu_copy.cpp client/gpu_copy_paths.cpp client/gpu_direct_trial.cpp client/handles.cpp
    client/host_reducer.cpp client/moving.cpp client/reduction.cpp client/ring_route.cpp
    client/row_requests.cpp client/shard_route.cpp
    client/table_step.cpp client/worker_role.cpp client/worker_rows.cpp client/worker_table.cpp
  PUBLIC paceline::base paceline::consistency paceline::transport
  PRIVATE paceline::kernels paceline::report PkgConfig::paceline_xxhash $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)

# Apart, since only the Python package needs it.
paceline_library(communicator
  SOURCES
    communicator/channel.cpp communicator/collective_queue.cpp communicator/communicator.cpp
    communicator/point_to_point.cpp communicator/progress_engine.cpp communicator/stages.cpp
    communicator/transfers.cpp
  PUBLIC paceline::runtime
  PRIVATE paceline::kernels PkgConfig::paceline_xxhash)
set_target_properties(paceline_communicator PROPERTIES EXCLUDE_FROM_ALL ON)
