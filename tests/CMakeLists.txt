find_package(GTest REQUIRED CONFIG)
find_package(rapidcheck REQUIRED CONFIG)
find_package(hwy REQUIRED CONFIG)
find_program(PACELINE_PYTEST NAMES pytest-3 pytest NAMES_PER_DIR REQUIRED)
include(GoogleTest)
string(COMPARE NOTEQUAL "${PACELINE_SANITIZE}" "" sanitized)
add_cxx_options($<$<CONFIG:Release>:-O1>)  # Compiling them takes longer than running them.

function(paceline_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_definitions(${name} PRIVATE
    PACELINE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" PACELINE_SANITIZED=$<BOOL:${sanitized}>)
  target_link_libraries(${name} PRIVATE fmt::fmt ${arg_USES})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

# The label "transports" is on the tests that a build with other transports could change.
function(paceline_unit_tests name label)
  paceline_test_program(${name} ${ARGN} GTest::gmock_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES
    PROPERTIES ENVIRONMENT PACELINE_SECRET=the-secret-of-the-tests LABELS ${label})
endfunction()

# Tests that start real processes, and watch them from outside.
function(paceline_process_tests name)
  add_test(NAME processes.${name} COMMAND ${PACELINE_PYTEST} -s test_${name}.py
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/processes)
  set_tests_properties(processes.${name} PROPERTIES LABELS "processes;${ARGN}"
    ENVIRONMENT_MODIFICATION PYTHONDONTWRITEBYTECODE=set:1
    ENVIRONMENT "PACELINE_BUILD=${PROJECT_BINARY_DIR};PACELINE_TRANSPORTS=tcp$<$<BOOL:${PACELINE_SHM}>: shm>")
endfunction()

paceline_unit_tests(transport_tests transports
  SOURCES transport/conformance_test.cpp transport/fake_verbs.cpp transport/handshake_test.cpp transport/link_rig.cpp
    transport/encryption_test.cpp transport/card_choice_test.cpp transport/made_up_host.cpp transport/trial_test.cpp
    transport/signal_test.cpp transport/verbs_link_test.cpp
  USES paceline::transport)
if(PACELINE_LINUX)
  target_sources(transport_tests PRIVATE transport/congestion_test.cpp)
endif()
target_compile_definitions(transport_tests PRIVATE PACELINE_SHM=$<BOOL:${PACELINE_SHM}>)

paceline_unit_tests(api_tests transports
  SOURCES runtime/communicator_test.cpp runtime/pinned_test.cpp runtime/public_api_test.cpp
  USES paceline::communicator paceline::kernels)

paceline_unit_tests(data_tests data
  SOURCES data/batches_test.cpp data/sampler_test.cpp data/sharding_test.cpp USES paceline::data rapidcheck)

if(NOT PACELINE_SANITIZE STREQUAL thread)  # These have one thread.
  paceline_unit_tests(runtime_tests runtime
    SOURCES
      base/files_test.cpp base/resources_test.cpp
      kernels/codecs_test.cpp kernels/elements_test.cpp runtime/codec/chunk_codec_test.cpp
      runtime/codec/compression_test.cpp runtime/consistency/cluster_model_test.cpp runtime/consistency/modes_test.cpp
      runtime/consistency/scheduler_test.cpp runtime/telemetry/event_log_test.cpp
      report/account_test.cpp runtime/chaos_test.cpp
      runtime/checkpoint_test.cpp runtime/control_test.cpp runtime/corrections_test.cpp runtime/guarantees_test.cpp
      runtime/group_test.cpp runtime/halves_test.cpp runtime/host_reduce_test.cpp runtime/job_state_test.cpp
      runtime/fragments_test.cpp runtime/gossip_test.cpp runtime/push_order_test.cpp runtime/streaming_test.cpp
      runtime/layout_test.cpp runtime/lifecycle_test.cpp runtime/look_ahead_test.cpp runtime/membership_test.cpp
      runtime/failover_test.cpp runtime/ledger_test.cpp runtime/replan_test.cpp runtime/ring_test.cpp
      runtime/simulated_link.cpp runtime/simulation.cpp
      runtime/snapshot_test.cpp runtime/sparse/bound_test.cpp runtime/sparse/row_cache_test.cpp
      runtime/sparse/chain_test.cpp runtime/sparse/expiry_test.cpp runtime/sparse/prefetch_test.cpp
      runtime/sparse/rows_test.cpp runtime/subscriber_test.cpp runtime/updater_test.cpp
    USES paceline::runtime paceline::kernels paceline::report hwy::hwy rapidcheck)
endif()

# Without libFuzzer they are only compiled, so that they keep up with the code.
function(paceline_fuzzer name)
  if(PACELINE_SANITIZE MATCHES fuzzer)
    paceline_test_program(${name} SOURCES fuzz/${name}.cpp USES ${ARGN} -fsanitize=fuzzer)
  else()
    paceline_library(${name} SOURCES fuzz/${name}.cpp PRIVATE ${ARGN})
  endif()
endfunction()
paceline_fuzzer(checkpoint_fuzz paceline::runtime)
paceline_fuzzer(wire_fuzz paceline::runtime)
if(PACELINE_TRAINER)
  paceline_fuzzer(files_fuzz paceline::train paceline::report)
endif()

paceline_test_program(probe SOURCES processes/probe.cpp USES paceline::runtime)
paceline_process_tests(staleness transports)
if(NOT PACELINE_SANITIZE)  # Valgrind cannot run a sanitized program.
  paceline_process_tests(zero_copy)
endif()

if(PACELINE_VERBS)
  foreach(shim verbs_counter verbs_disguise)
    add_library(${shim} MODULE processes/${shim}.cpp)
    target_link_libraries(${shim} PRIVATE ${CMAKE_DL_LIBS})
  endforeach()
endif()

if(PACELINE_TRAINER)
  paceline_unit_tests(trainer_tests trainer
    SOURCES data/dataset_test.cpp data/record_test.cpp data/split_file_test.cpp data/tables_test.cpp
      data/text_formats_test.cpp data/workload_formats_test.cpp
      models/gpu_checks_test.cpp models/gradient_test.cpp models/safetensors_test.cpp train/job_file_test.cpp
      train/progress_test.cpp train/run_folder_test.cpp train/saved_model_test.cpp train/straggler_test.cpp
    USES paceline::train rapidcheck)
  paceline_test_program(passes SOURCES processes/passes.cpp USES paceline::models)
  add_library(mock_resolver MODULE processes/mock_resolver.cpp)
  target_link_libraries(mock_resolver PRIVATE ${CMAKE_DL_LIBS})
  add_dependencies(optional_modules mock_resolver)  # The Python tests need it too.
  foreach(name advertising batches checkpoints compression failover failures gpu own_data includes joining local_steps
      manual metrics modes pods report
      resuming_tables sandbox simulate strangers workloads)
    paceline_process_tests(${name})
  endforeach()
  foreach(name bad_input library train)
    paceline_process_tests(${name} transports)
  endforeach()
endif()

if(PACELINE_TRAINER AND PACELINE_INSTALL)
  paceline_process_tests(install)
endif()

if(PACELINE_LINUX)
  add_subdirectory(gpu)
elseif(on_linux AND PACELINE_TRAINER)
  paceline_process_tests(posix transports)
endif()

if(PACELINE_BENCH)
  paceline_process_tests(bench)
endif()
