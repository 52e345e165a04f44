find_package(hwy REQUIRED CONFIG)

paceline_library(data
  SOURCES batches.cpp k_means.cpp matrix.cpp projection.cpp sampler.cpp samples.cpp sharding.cpp strata.cpp
  PUBLIC paceline::base Threads::Threads PRIVATE hwy::hwy)
set_source_files_properties(matrix.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)  # Highway includes it again.

if(PACELINE_TRAINER)
  add_subdirectory(readers)
endif()
if(TARGET arrow_libraries)
  add_subdirectory(arrow)
endif()
