find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(OpenSSL 3 REQUIRED)
find_package(nanobind 3 REQUIRED CONFIG)

option(PACELINE_PRIVATE_OPENSSL "The wheel will carry its own copy of OpenSSL" OFF)
if(PACELINE_PRIVATE_OPENSSL)
  target_compile_definitions(paceline_transport PRIVATE PACELINE_PRIVATE_OPENSSL)
endif()

# Before Python 3.12, nanobind has the stable ABI only with its backend in a package of its own.
nanobind_add_module(_core NB_SUPPRESS_WARNINGS BACKEND_MODULE nanobind_backend
  core/clusters.cpp core/communicator.cpp core/conversions.cpp core/dealing.cpp core/host.cpp core/interrupts.cpp
  core/module.cpp core/rows.cpp core/subscriber.cpp core/tables.cpp)
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(_core PRIVATE paceline::communicator paceline::data paceline::kernels fmt::fmt OpenSSL::Crypto)
# PyTorch's process may hold other versions of our libraries' symbols.
target_link_options(_core PRIVATE $<$<PLATFORM_ID:Linux>:LINKER:--exclude-libs,ALL>)

if(PACELINE_VERBS)
  add_subdirectory(verbs)
endif()

install(TARGETS _core LIBRARY DESTINATION paceline)
foreach(module paceline_verbs paceline_cuda)
  if(TARGET ${module})
    install(TARGETS ${module} LIBRARY DESTINATION paceline/modules)
  endif()
endforeach()
