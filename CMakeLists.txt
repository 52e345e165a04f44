cmake_minimum_required(VERSION 3.25)
project(paceline VERSION 0.1.0 LANGUAGES CXX)

string(COMPARE EQUAL "${CMAKE_SYSTEM_NAME}" Linux on_linux)
option(PACELINE_VERBS "Build the RDMA module (needs libibverbs and librdmacm)" ${on_linux})
option(PACELINE_SHM "Build the shared-memory transport (Linux only)" ${on_linux})
option(PACELINE_TRAINER "Build the models and the paceline command (needs oneDNN)" ON)
option(PACELINE_BENCH "Build paceline-bench" ${PROJECT_IS_TOP_LEVEL})
option(PACELINE_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
set(PACELINE_SANITIZE "" CACHE STRING "Sanitizers, as -fsanitize takes them")

include(cmake/settings.cmake)

add_subdirectory(base)
add_subdirectory(kernels)
add_subdirectory(transport)
add_subdirectory(runtime)
