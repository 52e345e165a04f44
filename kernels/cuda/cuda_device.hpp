#pragma once

#include "kernels/gpu.hpp"

namespace paceline::cuda {

/// Makes the GPU's context, which takes some hundred MiB of its memory.
[[nodiscard]] std::shared_ptr<GpuDevice> open_device(int gpu);

}  // namespace paceline::cuda
