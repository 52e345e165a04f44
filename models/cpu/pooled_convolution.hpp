#pragma once

#include "models/backend.hpp"

namespace paceline::models::cpu {

/// How many of these layers, from the first, the one below can stand for: three or none.
[[nodiscard]] std::size_t pooled_convolution_layers(std::span<const LayerSpec> layers, bool needs_input_gradient);

/// A convolution, max pooling and ReLU in one, for one thread. The convolution's output never leaves the cache. At
/// least three quarters of its gradient are zero, and the backward pass skips those, which oneDNN's cannot.
[[nodiscard]] std::unique_ptr<Layer> pooled_convolution(const LayerSpec& convolving, std::size_t batch,
                                                        const LayerMemory& memory, Device& device);

}  // namespace paceline::models::cpu
