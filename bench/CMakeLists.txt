find_package(benchmark REQUIRED CONFIG)

add_executable(paceline-bench push_pull.cpp)
target_include_directories(paceline-bench PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(paceline-bench PRIVATE paceline::runtime benchmark::benchmark fmt::fmt)
