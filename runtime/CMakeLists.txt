add_subdirectory(consistency)
add_subdirectory(telemetry)

find_package(nlohmann_json REQUIRED CONFIG)
find_package(PkgConfig REQUIRED)
pkg_check_modules(paceline_xxhash REQUIRED IMPORTED_TARGET libxxhash)

paceline_library(runtime
  SOURCES
    checkpoint.cpp launch.cpp layout.cpp link_probe.cpp peer.cpp rendezvous.cpp role.cpp running_jobs.cpp serving.cpp
    table_spec.cpp visit.cpp
    codec/chunk_codec.cpp codec/shard_codec.cpp codec/worker_codec.cpp
    coordinator/agenda.cpp coordinator/coordinator.cpp coordinator/link_reports.cpp coordinator/roster.cpp
    coordinator/visitors.cpp
    ring/butterfly_route.cpp ring/neighbours.cpp ring/reduction.cpp ring/ring_route.cpp
    shard/chunk_store.cpp shard/shard.cpp shard/shard_table.cpp shard/shard_threads.cpp
    sparse/records.cpp sparse/row_cache.cpp sparse/row_channel.cpp sparse/row_format.cpp sparse/row_store.cpp
    sparse/shard_rows.cpp sparse/sparse_state.cpp sparse/sparse_table.cpp sparse/worker_rows.cpp
    update/corrector.cpp update/look_ahead.cpp update/updater.cpp
    wire/control.cpp
    worker/blocking.cpp worker/blocking_loop.cpp worker/declaring.cpp worker/gpu_copy.cpp worker/handles.cpp
    worker/shard_route.cpp worker/sitting.cpp worker/table_state.cpp worker/worker_role.cpp worker/worker_table.cpp
  PUBLIC paceline::base paceline::consistency paceline::transport
  PRIVATE paceline::kernels paceline::telemetry PkgConfig::paceline_xxhash $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
