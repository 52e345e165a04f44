#pragma once

#include <memory>

#include "kernels/gpu.hpp"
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
  /// Batch normalisation's statistics.
  float* mean = nullptr;
  float* variance = nullptr;
  /// For a ReLU: what it adds to its input, and the gradient from its output's second reader.
  const float* addend = nullptr;
  const float* second_output_gradient = nullptr;
};

/// What batch normalisation does in a forward pass.
struct Pass {
  /// It goes by its statistics, and not by the batch's own. No backward pass may follow.
  bool evaluates = false;
  /// Otherwise the statistics move by this share to the batch's mean and unbiased variance.
  float share = 0;
};

/// Its methods give work to its back end's stream.
class Layer {
 public:
  virtual ~Layer() = default;

  virtual void forward(Pass pass) = 0;
  /// Overwrites the gradients, for the last forward pass.
  virtual void backward() = 0;
};

/// A device with its layers. Use it only on the thread that made it.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual Device& device() = 0;
  [[nodiscard]] virtual Stream& stream() = 0;
  [[nodiscard]] virtual std::string description() const = 0;
  /// How many of these layers, from the first, it would run as one. Only the first of them has parameters.
  [[nodiscard]] virtual std::size_t fusable(std::span<const LayerSpec> layers, bool needs_input_gradient) const = 0;
  /// `layers` are one, or as many as fusable() said. The result must not outlive this.
  [[nodiscard]] virtual std::unique_ptr<Layer> make_layer(std::span<const LayerSpec> layers, std::size_t batch,
                                                          const LayerMemory& memory) = 0;
};

[[nodiscard]] std::unique_ptr<Backend> cpu_backend(int threads);

/// Whether a GPU may round the factors of its products to 10 bits, which is several times faster.
enum class Precision : std::uint8_t { tf32, fp32 };

/// The one symbol of the module that calls cuDNN and cuBLAS. Its number changes with this header.
using GpuBackendEntry = Backend*(const std::shared_ptr<GpuDevice>& device, Precision precision);
constexpr const char* gpu_backend_entry = "paceline_gpu_backend_1";

}  // namespace paceline::models
