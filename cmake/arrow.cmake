# Makes the target arrow_libraries from the system's Arrow, or from what scripts/install-arrow has fetched.
if(NOT PACELINE_ARROW OR NOT PACELINE_TRAINER)
  return()
endif()

set(fetched ${PROJECT_SOURCE_DIR}/build/arrow)
file(GLOB wheels_libraries ${fetched}/pyarrow/libarrow.so.* ${fetched}/pyarrow/libarrow_flight.so.*
  ${fetched}/pyarrow/libparquet.so.*)
find_package(PkgConfig REQUIRED)
set(CMAKE_PREFIX_PATH ${fetched} ${CMAKE_PREFIX_PATH})
pkg_check_modules(arrow QUIET IMPORTED_TARGET arrow-flight>=23 parquet>=23)
list(POP_FRONT CMAKE_PREFIX_PATH)

if(arrow_FOUND)
  add_library(arrow_libraries ALIAS PkgConfig::arrow)
elseif(wheels_libraries AND NOT CMAKE_CROSSCOMPILING)
  add_library(arrow_libraries INTERFACE IMPORTED)
  target_include_directories(arrow_libraries INTERFACE ${fetched}/pyarrow/include)
  target_link_libraries(arrow_libraries INTERFACE ${wheels_libraries})
elseif(PACELINE_ARROW STREQUAL AUTO)
  message(STATUS "Arrow was not found, so Parquet and the batch service are left out; `make build` fetches it")
else()
  message(FATAL_ERROR "PACELINE_ARROW needs Arrow 23 or later, with Parquet and Flight; run scripts/install-arrow")
endif()
