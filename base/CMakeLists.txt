paceline_library(base SOURCES check.cpp module.cpp PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  PACELINE_BUILT_MODULES="${PROJECT_BINARY_DIR}/lib/paceline")
