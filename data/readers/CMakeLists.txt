find_package(PkgConfig REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)
find_package(Boost REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED CONFIG)
pkg_check_modules(readers_libraries REQUIRED IMPORTED_TARGET icu-i18n icu-uc libexif libjpeg libxxhash libzip)

paceline_library(readers
  SOURCES array_file.cpp arrays.cpp arrow_module.cpp cache.cpp cells.cpp cifar.cpp classes.cpp collector.cpp
    columnar.cpp corpus.cpp csv.cpp dataset.cpp folders.cpp
    header.cpp images.cpp layout.cpp libsvm.cpp lines.cpp names.cpp number_lines.cpp picture.cpp
    picture_decoders.cpp profile.cpp ratings.cpp record.cpp regression.cpp separator.cpp sources.cpp split_file.cpp
    spool.cpp stream.cpp survey.cpp table.cpp table_samples.cpp text.cpp words.cpp
  PUBLIC paceline::data
  PRIVATE PkgConfig::readers_libraries Boost::headers PNG::PNG ZLIB::ZLIB nlohmann_json::nlohmann_json)
