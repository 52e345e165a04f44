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
  /// The same, for a change that travels while the steps go on.
  void send_change(std::size_t parameter);
  /// Once the table has the answer: takes its weights, and keeps the steps since send_change().
  void merge(std::size_t parameter);

  /// A tensor's arrays on the host. An empty one stands for how it starts.
  struct State {
    std::vector<float> start;  ///< The table's weights, at begin().
    std::vector<float> weights;
    std::vector<float> first;
    std::vector<float> second;
  };
  /// The first two arrays only `with_weights`.
  [[nodiscard]] State read(std::size_t parameter, bool with_weights);
  /// If the table's weights are no longer `start`, the tensor's own move as far.
  void restore(std::size_t parameter, State state);

 private:
  [[nodiscard]] std::vector<float> download(std::span<const float> array, std::span<float> pinned);
  void upload(std::span<float> array, std::span<const float> values, std::span<float> pinned);

  struct Tensor {
    Binding shared;
    Array<float> weights;
    Array<float> gradient;
    Array<float> first;
    Array<float> second;
    Array<float> sent;  // The weights at send_change().
  };

  void subtract(std::span<float> from, const float* values);

  Device& device_;
  Stream& stream_;
  float initial_state_;
  std::vector<Tensor> tensors_;
  std::vector<Binding> own_;
};

}  // namespace paceline::models
