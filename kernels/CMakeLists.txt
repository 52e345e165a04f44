find_package(hwy REQUIRED CONFIG)

paceline_library(kernels SOURCES cpu_device.cpp patches.cpp update.cpp PUBLIC paceline::base PRIVATE hwy::hwy)
# A vector and the tail after it must round alike, so the compiler may fuse only what the source does.
set_source_files_properties(update.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
