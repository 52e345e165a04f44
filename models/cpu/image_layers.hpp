#pragma once

#include "models/backend.hpp"

/// The layers that are oneDNN primitives. All that differs between oneDNN's major versions is in image_layers.cpp.
namespace paceline::models::cpu {

[[nodiscard]] std::unique_ptr<Layer> convolution(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory);
[[nodiscard]] std::unique_ptr<Layer> batch_norm(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory);
[[nodiscard]] std::unique_ptr<Layer> pooling(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory);
[[nodiscard]] std::unique_ptr<Layer> flatten(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory);

}  // namespace paceline::models::cpu
