find_package(benchmark REQUIRED CONFIG)

add_executable(paceline-bench
  kernel_cases.cpp link_cases.cpp log_cases.cpp main.cpp order.cpp partner.cpp round_cases.cpp staleness_cases.cpp)
target_include_directories(paceline-bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(paceline-bench PRIVATE
  paceline::runtime paceline::kernels paceline::telemetry benchmark::benchmark fmt::fmt)

if(PACELINE_LINUX)
  add_executable(delay_line peers/delay_line.cpp)
endif()
