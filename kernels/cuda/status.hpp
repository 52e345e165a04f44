#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "base/errors.hpp"

namespace paceline::cuda {

/// `action` follows "cannot".
inline void require(cudaError_t status, std::string_view action, std::string_view object = "") {
  if (status == cudaSuccess) return;
  throw running_error("the GPU cannot {}{}: {} ({})", action, object, cudaGetErrorString(status),
                      cudaGetErrorName(status));
}

/// For a release in a destructor. It fails only once the GPU has, or as the process ends: the first is reported by the
/// next call that can throw, and in neither case is anything left to release.
inline void release(cudaError_t /*status*/) {}

}  // namespace paceline::cuda
