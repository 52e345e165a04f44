find_package(CLI11 REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED CONFIG)

add_executable(paceline
  arguments.cpp batches.cpp child.cpp console.cpp doctor.cpp gpu_doctor.cpp launcher.cpp main.cpp model_commands.cpp
  preflight.cpp rdma_doctor.cpp report.cpp
  role_process.cpp roles.cpp running_job.cpp serve.cpp simulate.cpp split.cpp train_command.cpp trial_job.cpp
  cluster/doctor_task.cpp cluster/rendezvous.cpp cluster/train_task.cpp)
target_include_directories(paceline PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(paceline PRIVATE PACELINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(paceline PRIVATE paceline::train paceline::report CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json)

# CLI11 takes longer to optimise than all the rest, and runs once.
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O1>)
set_target_properties(paceline PROPERTIES UNITY_BUILD_BATCH_SIZE 12)
