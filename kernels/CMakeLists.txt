find_package(hwy REQUIRED CONFIG)

paceline_library(kernels SOURCES codecs.cpp cpu_device.cpp elements.cpp gpu.cpp integer_codecs.cpp packed_sum.cpp
  patches.cpp reduce.cpp update.cpp PUBLIC paceline::base PRIVATE hwy::hwy)
# A vector and the tail after it must round alike, as must the host and a GPU. So a compiler may fuse only what the
# source does.
set_source_files_properties(elements.cpp update.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
# Highway includes these again.
set_source_files_properties(codecs.cpp integer_codecs.cpp patches.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(with_cuda)
  paceline_module(cuda SOURCES cuda/cuda_device.cpp cuda/cuda_gpus.cpp cuda/cuda_stream.cpp cuda/current_gpu.cpp
    cuda/launch.cu PRIVATE CUDA::cudart_static)
  target_compile_options(paceline_cuda PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;-Xcompiler=-Wall,-Wextra;-Xptxas=--warn-on-spills,--warn-on-local-memory-usage>")
  add_dependencies(paceline_kernels paceline_cuda)
endif()
