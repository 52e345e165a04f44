#pragma once

#include "models/cuda/context.hpp"

namespace paceline::models::cuda {

using MakeLayer = std::unique_ptr<Layer>(Context& context, const LayerSpec& spec, std::size_t batch,
                                         const LayerMemory& memory);

[[nodiscard]] MakeLayer dense;
[[nodiscard]] MakeLayer convolution;
[[nodiscard]] MakeLayer pooling;
[[nodiscard]] MakeLayer batch_norm;
[[nodiscard]] MakeLayer flatten;

/// What each of them is made from.
class GpuLayer : public Layer {
 public:
  GpuLayer(Context& shared, const LayerSpec& description, std::size_t samples, const LayerMemory& memory)
      : context(shared), spec(description), batch(samples), at(memory) {
    if (at.bias.gradient != nullptr && spec.kind != LayerSpec::Kind::batch_norm) context.reserve_rows(output_pixels());
  }

 protected:
  [[nodiscard]] std::size_t output_pixels() const { return batch * spec.output.pixels(); }
  /// These two do nothing in a layer without a bias.
  void add_bias() const {
    if (!spec.has_bias) return;
    context.stream().run(batch * spec.output.count(),
                         kernels::AddBias{at.bias.weights, at.output, spec.output.channels});
  }
  void sum_bias_gradient() const {
    if (spec.has_bias) context.sum_rows(at.output_gradient, output_pixels(), spec.output.channels, at.bias.gradient);
  }

  Context& context;
  const LayerSpec spec;
  const std::size_t batch;
  const LayerMemory at;
};

}  // namespace paceline::models::cuda
