# Compiler settings, and the helper that every folder declares its target with.
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # There are none, and scanning would undo the unity build.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of the time for a file goes on Asio's headers, so several are compiled as one. Within a target, even names in
# unnamed namespaces must therefore differ.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 10)

# With relative paths, the wheel and the other presets find the objects of the first build.
find_program(PACELINE_CCACHE ccache)
if(PACELINE_CCACHE AND PROJECT_IS_TOP_LEVEL AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${PACELINE_CCACHE})
endif()

function(add_cxx_options)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${ARGN}>")
endfunction()

add_cxx_options(-Wall -Wextra -Wpedantic -Wno-missing-field-initializers)
if(NOT APPLE)
  add_cxx_options(-fno-semantic-interposition)
endif()
if(NOT CMAKE_UNITY_BUILD)  # There, one file's constants would be in scope in the next.
  add_cxx_options(-Wshadow)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC pairs Asio's recycled coroutine frames with the wrong delete, and remarks on each of Asio's fences under TSan.
  add_cxx_options(-Wno-mismatched-new-delete -Wno-tsan)
  # It takes each file of a unity build for a header.
  add_cxx_options(-Wno-subobject-linkage)
  # GCC 12 sees overlapping copies in std::string's operator+ (its bug 105329).
  add_cxx_options($<$<VERSION_LESS:${CMAKE_CXX_COMPILER_VERSION},13>:-Wno-restrict>)
elseif(CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  add_cxx_options(-Wno-deprecated-declarations)  # It fires inside libstdc++ 12's stable_sort.
endif()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # Vector code uses NEON. GCC 12 crashes on the update rules for SVE, whose vectors also cannot go in an array.
  add_compile_definitions("HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
endif()
if(NOT PACELINE_LINUX)
  add_compile_definitions(PACELINE_POSIX_ONLY BOOST_ASIO_DISABLE_EPOLL BOOST_ASIO_DISABLE_EVENTFD)
endif()
if(PACELINE_SANITIZE)
  add_cxx_options(-fsanitize=${PACELINE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${PACELINE_SANITIZE})
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)

# paceline_library(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...]) makes paceline::NAME from the current folder.
# Public headers are included as <paceline/x.hpp>, all others by their path from the root.
function(paceline_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PUBLIC;PRIVATE")
  add_library(paceline_${name} STATIC ${arg_SOURCES})
  add_library(paceline::${name} ALIAS paceline_${name})
  set_target_properties(paceline_${name} PROPERTIES EXPORT_NAME ${name})
  target_compile_features(paceline_${name} PUBLIC cxx_std_20)
  target_include_directories(paceline_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/include)
    target_include_directories(paceline_${name} PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
  endif()
  target_link_libraries(paceline_${name} PUBLIC ${arg_PUBLIC} PRIVATE fmt::fmt ${arg_PRIVATE})
endfunction()

# paceline_module(NAME [SOURCES ...] [PRIVATE ...]) makes the libpaceline_NAME.so that load_module() loads.
function(paceline_module name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;PRIVATE")
  add_library(paceline_${name} MODULE ${arg_SOURCES})
  target_include_directories(paceline_${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(paceline_${name} PRIVATE paceline::base fmt::fmt ${arg_PRIVATE})
  set_target_properties(paceline_${name} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/paceline)
endfunction()
