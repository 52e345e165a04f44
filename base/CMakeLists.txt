set(system posix)
if(PACELINE_LINUX)
  set(system linux)
endif()
paceline_library(base
  SOURCES check.cpp close_on_fork.cpp files.cpp module.cpp resources.cpp system_${system}.cpp
  PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(NOT PROJECT_IS_TOP_LEVEL)
  # CMake puts it in the run path of the other project's programs, until they are installed.
  target_link_directories(paceline_base INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/lib/paceline>)
endif()
