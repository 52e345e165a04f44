add_subdirectory(consistency)
add_subdirectory(telemetry)

paceline_library(runtime
  SOURCES
    coordinator.cpp layout.cpp link_probe.cpp peer.cpp role.cpp table_spec.cpp
    ring/butterfly_route.cpp ring/neighbours.cpp ring/reduction.cpp ring/ring_route.cpp
    shard/chunk_store.cpp shard/shard.cpp shard/shard_table.cpp shard/shard_threads.cpp
    update/updater.cpp
    wire/control.cpp
    worker/blocking.cpp worker/handles.cpp worker/shard_route.cpp worker/table_state.cpp worker/worker_role.cpp
    worker/worker_table.cpp
  PUBLIC paceline::base paceline::consistency paceline::transport
  PRIVATE paceline::kernels paceline::telemetry)
