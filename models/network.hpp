#pragma once

#include <functional>

#include "models/backend.hpp"

namespace paceline::models {

/// An architecture, laid out on a device for one batch size.
class Network {
 public:
  /// `parameters` are in the order of parameters_of().
  Network(const Architecture& architecture, Backend& backend, std::size_t batch, std::span<const Binding> parameters);

  /// Takes up to a batch of samples from the host.
  [[nodiscard]] Score forward(std::span<const float> inputs, std::span<const std::uint32_t> labels);
  /// After a forward pass on a whole batch. Calls `on_ready(parameter)` as soon as a gradient is written and the pass
  /// reads that parameter no more, last layer first.
  void backward(const std::function<void(std::size_t parameter)>& on_ready);

 private:
  struct Stage {
    std::unique_ptr<Layer> layer;
    std::size_t first_parameter = 0;
    std::size_t parameter_end = 0;
  };

  float* allocate(std::size_t count);

  Backend& backend_;
  std::size_t batch_;
  std::size_t classes_;
  std::vector<DeviceMemory> memory_;
  std::vector<Stage> stages_;
  float* input_ = nullptr;
  float* logits_ = nullptr;
  float* logits_gradient_ = nullptr;
};

}  // namespace paceline::models
