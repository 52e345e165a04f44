find_package(CLI11 REQUIRED CONFIG)

add_executable(paceline child.cpp console.cpp doctor.cpp launcher.cpp main.cpp role_process.cpp train_command.cpp)
target_include_directories(paceline PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(paceline PRIVATE PACELINE_VERSION="${PROJECT_VERSION}")
target_link_libraries(paceline PRIVATE paceline::train CLI11::CLI11 fmt::fmt)
