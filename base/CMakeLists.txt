paceline_library(base SOURCES check.cpp module.cpp PRIVATE ${CMAKE_DL_LIBS})
# A wheel must not look in the temporary folder that it was built in, which anyone could make again.
set_source_files_properties(module.cpp PROPERTIES COMPILE_DEFINITIONS
  PACELINE_BUILT_MODULES="$<$<NOT:$<BOOL:${SKBUILD}>>:${PROJECT_BINARY_DIR}/lib/paceline>")
