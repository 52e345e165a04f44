add_subdirectory(consistency)
add_subdirectory(telemetry)

paceline_library(runtime
  SOURCES
    coordinator.cpp layout.cpp peer.cpp role.cpp table_spec.cpp
    shard/chunk_store.cpp shard/shard.cpp shard/shard_table.cpp shard/updater.cpp
    wire/control.cpp
    worker/blocking.cpp worker/handles.cpp worker/table_state.cpp worker/worker_role.cpp worker/worker_table.cpp
  PUBLIC paceline::base paceline::consistency paceline::transport
  PRIVATE paceline::kernels paceline::telemetry)
