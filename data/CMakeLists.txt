find_package(ZLIB REQUIRED)

paceline_library(data SOURCES batches.cpp dataset.cpp idx.cpp sharding.cpp PUBLIC paceline::base PRIVATE ZLIB::ZLIB)
