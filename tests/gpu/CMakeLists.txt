# Each folder of modules stands in front of the real ones, through PACELINE_MODULE_DIR.
function(paceline_test_module folder name)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "" "SOURCES;USES")
  add_library(${folder}_${name} MODULE ${arg_SOURCES})
  target_include_directories(${folder}_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${folder}_${name} PRIVATE fmt::fmt ${arg_USES})
  set_target_properties(${folder}_${name} PROPERTIES
    OUTPUT_NAME paceline_${name} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/${folder})
endfunction()

function(run_gpu_tests_on prefix modules)
  gtest_discover_tests(gpu_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_PREFIX ${prefix}. ${ARGN}
    PROPERTIES ENVIRONMENT PACELINE_NEEDS_GPU=1
      ENVIRONMENT_MODIFICATION PACELINE_MODULE_DIR=set:${modules}:${PROJECT_BINARY_DIR}/lib/paceline)
endfunction()

set(strict ${PROJECT_BINARY_DIR}/tests/strict)
paceline_test_module(strict cuda SOURCES strict_bindings.cpp strict_gpu.cpp $<$<BOOL:${PACELINE_VERBS}>:strict_card.cpp>
  USES paceline::kernels Threads::Threads)

paceline_test_program(gpu_tests SOURCES table_test.cpp USES paceline::runtime paceline::kernels GTest::gmock_main)
gtest_discover_tests(gpu_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES TEST_PREFIX gpu. PROPERTIES LABELS gpu)
run_gpu_tests_on(strict ${strict} TEST_FILTER -GpuLayers.*)

if(PACELINE_TRAINER)
  target_sources(gpu_tests PRIVATE layers_test.cpp)
  target_link_libraries(gpu_tests PRIVATE paceline::models)
  paceline_test_module(strict cudnn SOURCES strict_layers.cpp USES paceline::models)
endif()

if(with_cuda)
  add_library(old_driver SHARED old_driver.cpp)
  set_target_properties(old_driver PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/old_driver)
endif()

if(with_cudnn)
  paceline_unit_tests(cudnn_tests trainer SOURCES descriptors_test.cpp USES paceline::models paceline_cudnn_layers)
  paceline_test_module(stand_in cudnn SOURCES stand_ins.cpp USES paceline_cudnn_layers)
  run_gpu_tests_on(stand_in ${PROJECT_BINARY_DIR}/tests/stand_in:${strict} TEST_FILTER GpuLayers.*)
endif()
