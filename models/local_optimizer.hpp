#pragma once

#include "kernels/update.hpp"
#include "models/backend.hpp"

namespace paceline::models {

/// A worker's own copy of the weights, on its device, and an optimizer that steps on it between two pushes.
class LocalOptimizer {
 public:
  /// `shared` are the table's tensors. The first array of the optimizer's state starts at `initial_state`.
  LocalOptimizer(Backend& backend, std::span<const Parameter> parameters, std::span<const Binding> shared,
                 float initial_state);

  /// What a network is to work on.
  [[nodiscard]] const std::vector<Binding>& bindings() const { return own_; }

  /// Starts from the table's weights.
  void begin();
  /// For a parameter whose gradient is written.
  void update(std::size_t parameter, const kernels::UpdateStep& step);
  /// Writes the weights at begin() less those of now as the table's gradient.
  void write_change(std::size_t parameter);

 private:
  struct Tensor {
    Binding shared;
    Array<float> weights;
    Array<float> gradient;
    Array<float> first;
    Array<float> second;
  };

  Stream& stream_;
  std::vector<Tensor> tensors_;
  std::vector<Binding> own_;
};

}  // namespace paceline::models
