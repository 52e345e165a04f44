# Debian's package config for oneDNN insists on OpenCL's headers, which we do not use.
find_path(DNNL_INCLUDE_DIR oneapi/dnnl/dnnl.hpp REQUIRED)
find_library(DNNL_LIBRARY dnnl REQUIRED)
find_package(OpenMP REQUIRED)
find_package(nlohmann_json REQUIRED CONFIG)

paceline_library(models
  SOURCES architecture.cpp network.cpp safetensors.cpp cpu/cpu_backend.cpp cpu/image_layers.cpp cpu/pooled_convolution.cpp
  PUBLIC paceline::base paceline::kernels
  PRIVATE ${DNNL_LIBRARY} OpenMP::OpenMP_CXX nlohmann_json::nlohmann_json)
target_include_directories(paceline_models SYSTEM PRIVATE ${DNNL_INCLUDE_DIR})
