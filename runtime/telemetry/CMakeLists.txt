find_package(nlohmann_json REQUIRED CONFIG)

paceline_library(telemetry SOURCES event_log.cpp
  PUBLIC paceline::base PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
