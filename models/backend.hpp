#pragma once

#include <memory>

#include "kernels/device.hpp"
#include "models/architecture.hpp"

namespace paceline::models {

/// Where a parameter and its gradient lie. A layer works on them in place and owns neither.
struct Binding {
  const float* weights = nullptr;
  float* gradient = nullptr;
};

/// The memory that a layer works on, all of it the device's. It never moves.
struct LayerMemory {
  const float* input = nullptr;
  float* output = nullptr;
  float* input_gradient = nullptr;  ///< Null if nobody needs it.
  const float* output_gradient = nullptr;
  Binding weight;
  Binding bias;
};

/// Its methods give work to the device's stream.
class Layer {
 public:
  virtual ~Layer() = default;

  virtual void forward() = 0;
  /// Overwrites the gradients, for the last forward pass.
  virtual void backward() = 0;
};

/// Sums over samples.
struct Score {
  double loss = 0;
  std::uint64_t correct = 0;
  std::uint64_t samples = 0;

  Score& operator+=(const Score& other) {
    loss += other.loss;
    correct += other.correct;
    samples += other.samples;
    return *this;
  }
};

/// A device with its layers. Use it only on the thread that made it.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual Device& device() = 0;
  [[nodiscard]] virtual std::string description() const = 0;
  /// How many of these layers, from the first, it would run as one. Only the first of them has parameters.
  [[nodiscard]] virtual std::size_t fusable(std::span<const LayerSpec> layers, bool needs_input_gradient) const = 0;
  /// `layers` are one, or as many as fusable() said.
  [[nodiscard]] virtual std::unique_ptr<Layer> make_layer(std::span<const LayerSpec> layers, std::size_t batch,
                                                          const LayerMemory& memory) = 0;
  /// Softmax cross-entropy of the first `labels.size()` rows. It writes the gradient of the mean loss, and waits for
  /// the stream. The labels are the host's.
  [[nodiscard]] virtual Score cross_entropy(const float* logits, std::size_t classes,
                                            std::span<const std::uint32_t> labels, float* gradient) = 0;
};

/// `device` is "auto", "cpu" or "cuda". Throws Error if that one cannot be had.
[[nodiscard]] std::unique_ptr<Backend> open_backend(std::string_view device, int threads);

}  // namespace paceline::models
