#pragma once

#include "models/backend.hpp"

namespace paceline::models {

/// Loads the module of GPU layers. Where the system's loader does not find cuDNN or cuBLAS, it looks where the toolkit,
/// conda and pip put them. Throws Error with the cause and the remedy.
[[nodiscard]] GpuBackendEntry* load_gpu_layers();

}  // namespace paceline::models
