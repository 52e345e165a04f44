find_package(hwy REQUIRED CONFIG)

paceline_library(data
  SOURCES batches.cpp k_means.cpp matrix.cpp projection.cpp sampler.cpp samples.cpp sharding.cpp strata.cpp
  PUBLIC paceline::base Threads::Threads PRIVATE hwy::hwy)

if(PACELINE_TRAINER)
  add_subdirectory(readers)
endif()
