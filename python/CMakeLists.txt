find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind REQUIRED CONFIG)

nanobind_add_module(_core NB_SUPPRESS_WARNINGS
  core/communicator.cpp core/conversions.cpp core/dealing.cpp core/host.cpp core/interrupts.cpp core/module.cpp
  core/rows.cpp core/tables.cpp)
target_compile_options(nanobind-static PRIVATE -w)  # Our warnings are for our own code.
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_core PRIVATE paceline::runtime paceline::data paceline::kernels fmt::fmt)
# PyTorch's process may hold other versions of our libraries' symbols.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

install(TARGETS _core LIBRARY DESTINATION paceline)
foreach(module paceline_verbs paceline_cuda)
  if(TARGET ${module})
    install(TARGETS ${module} LIBRARY DESTINATION paceline/modules)
  endif()
endforeach()
