# Debian's package config for oneDNN insists on OpenCL's headers, which we do not use.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(nlohmann_json REQUIRED CONFIG)

paceline_library(models
  SOURCES architecture.cpp feed.cpp gpu_checks.cpp local_optimizer.cpp network.cpp nvidia_libraries.cpp
    safetensors.cpp device_choice.cpp cpu/cpu_backend.cpp cpu/image_layers.cpp cpu/pooled_convolution.cpp
  PUBLIC paceline::base paceline::kernels
  PRIVATE ${DNNL_LIBRARY} OpenMP::OpenMP_CXX nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_include_directories(paceline_models SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
set_source_files_properties(nvidia_libraries.cpp PROPERTIES COMPILE_DEFINITIONS
  PACELINE_CUBLAS_LIBRARY="libcublas.so.${CUDAToolkit_VERSION_MAJOR}")

if(with_cudnn)
  # An object library, so that a test can link the same code against stand-ins for the calls that need a GPU.
  add_library(paceline_cudnn_layers OBJECT
    cuda/context.cpp cuda/convolution.cpp cuda/cuda_backend.cpp cuda/descriptors.cpp cuda/layers.cpp)
  target_include_directories(paceline_cudnn_layers PUBLIC ${PROJECT_SOURCE_DIR})
  target_include_directories(paceline_cudnn_layers SYSTEM PUBLIC ${CUDNN_INCLUDE_DIR})
  target_link_libraries(paceline_cudnn_layers PUBLIC paceline::base fmt::fmt ${CUDNN_LIBRARY} CUDA::cublas)
  paceline_module(cudnn PRIVATE paceline_cudnn_layers)
  add_dependencies(paceline_models paceline_cudnn)
endif()
