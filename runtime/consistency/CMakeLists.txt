paceline_library(consistency SOURCES plan.cpp presets.cpp scheduler.cpp PUBLIC paceline::base)
