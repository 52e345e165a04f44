find_package(nlohmann_json REQUIRED CONFIG)

paceline_library(telemetry
  SOURCES account.cpp chart.cpp event_log.cpp history.cpp log_reader.cpp page.cpp phrases.cpp
    report.cpp trace.cpp verdict.cpp
  PUBLIC paceline::base PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
