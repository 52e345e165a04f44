paceline_library(consistency SOURCES cluster_model.cpp plan.cpp plan_checks.cpp plugin.cpp presets.cpp scheduler.cpp
  PUBLIC paceline::base PRIVATE ${CMAKE_DL_LIBS})
