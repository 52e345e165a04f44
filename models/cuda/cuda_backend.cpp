#include "models/cuda/layers.hpp"
#include "models/relu.hpp"

namespace paceline::models::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(std::shared_ptr<GpuDevice> device, Precision precision) : context_(std::move(device), precision) {}

  Device& device() override { return context_.device(); }
  Stream& stream() override { return context_.stream(); }

  [[nodiscard]] std::string description() const override {
    const auto version = cudnnGetVersion();
    return fmt::format("cuDNN {}.{}, {}", version / 10000, version / 100 % 100,
                       context_.precision() == Precision::fp32 ? "fp32" : "TF32");
  }

  [[nodiscard]] std::size_t fusable(std::span<const LayerSpec> /*layers*/, bool /*needs*/) const override { return 1; }

  std::unique_ptr<Layer> make_layer(std::span<const LayerSpec> layers, std::size_t batch,
                                    const LayerMemory& memory) override {
    const LayerSpec& spec = layers.front();
    switch (spec.kind) {
      case LayerSpec::Kind::dense:
        return dense(context_, spec, batch, memory);
      case LayerSpec::Kind::convolution:
        return convolution(context_, spec, batch, memory);
      case LayerSpec::Kind::max_pool:
      case LayerSpec::Kind::average_pool:
        return pooling(context_, spec, batch, memory);
      case LayerSpec::Kind::batch_norm:
        return batch_norm(context_, spec, batch, memory);
      case LayerSpec::Kind::flatten:
        return flatten(context_, spec, batch, memory);
      case LayerSpec::Kind::relu:
        break;
    }
    return std::make_unique<Relu>(stream(), batch * spec.output.count(), memory);
  }

 private:
  Context context_;
};

}  // namespace
}  // namespace paceline::models::cuda

extern "C" paceline::models::Backend* paceline_gpu_backend_1(const std::shared_ptr<paceline::GpuDevice>& device,
                                                             paceline::models::Precision precision) {
  return new paceline::models::cuda::CudaBackend(device, precision);
}
