#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <new>

namespace paceline::cuda {

/// Makes a GPU the thread's current one while it lives, and then puts back what the thread had. That is a context, or
/// none: selecting the last GPU again would make a context on GPU 0 for a thread that never had one.
class CurrentGpu {
 public:
  /// Throws Error.
  explicit CurrentGpu(int gpu);
  /// For a destructor, and for a caller that looks at status().
  CurrentGpu(int gpu, std::nothrow_t) noexcept;
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

  [[nodiscard]] cudaError_t status() const { return status_; }

 private:
  CUcontext before_ = nullptr;
  bool knows_before_;
  cudaError_t status_;
};

}  // namespace paceline::cuda
