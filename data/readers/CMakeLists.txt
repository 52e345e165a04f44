find_package(PkgConfig REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
find_package(nlohmann_json REQUIRED CONFIG)
pkg_check_modules(for_readers REQUIRED IMPORTED_TARGET libturbojpeg libxxhash libzip)

paceline_library(readers
  SOURCES array_file.cpp arrays.cpp cache.cpp cifar.cpp collector.cpp corpus.cpp csv.cpp dataset.cpp images.cpp
    libsvm.cpp names.cpp number_lines.cpp picture.cpp ratings.cpp regression.cpp sources.cpp split_file.cpp spool.cpp
    stream.cpp table.cpp text.cpp words.cpp
  PUBLIC paceline::data PRIVATE PkgConfig::for_readers PNG::PNG ZLIB::ZLIB nlohmann_json::nlohmann_json)
