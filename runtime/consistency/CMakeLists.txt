paceline_library(consistency SOURCES cluster_model.cpp plan.cpp plugin.cpp presets.cpp scheduler.cpp
  PUBLIC paceline::base PRIVATE ${CMAKE_DL_LIBS})
