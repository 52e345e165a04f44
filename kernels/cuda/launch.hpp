#pragma once

#include <cuda_runtime_api.h>

#include "kernels/elements.hpp"

namespace paceline::cuda {

/// The lowest compute capability that the kernels were compiled for, as 75 for 7.5.
[[nodiscard]] int least_capability();

/// Gives the kernel to `stream`, for indices up to `count`.
[[nodiscard]] cudaError_t launch(cudaStream_t stream, std::size_t count, const kernels::Kernel& kernel);

}  // namespace paceline::cuda
