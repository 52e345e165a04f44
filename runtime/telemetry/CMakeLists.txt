paceline_library(telemetry SOURCES event_log.cpp PUBLIC paceline::base)
