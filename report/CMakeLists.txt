find_package(nlohmann_json REQUIRED CONFIG)

paceline_library(report
  SOURCES account.cpp chart.cpp history.cpp log_reader.cpp page.cpp phrases.cpp report.cpp trace.cpp verdict.cpp
  PUBLIC paceline::telemetry PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
