// The module of layers for the strict GPU: the CPU's own, given to its stream. So the bits are the CPU's.

#include "models/backend.hpp"
#include "tests/gpu/strict_gpu.hpp"

namespace paceline::test {
namespace {

using models::Layer;
using models::LayerSpec;

// oneDNN wants a layer made and run on one thread.
class LateLayer final : public Layer {
 public:
  LateLayer(StrictQueue& queue, std::shared_ptr<Layer> layer) : queue_(queue), layer_(std::move(layer)) {}
  ~LateLayer() override {
    queue_.run_on_device([this] { layer_.reset(); });
  }

  void forward(models::Pass pass) override {
    queue_.give([layer = layer_, pass] { layer->forward(pass); });
  }
  void backward() override {
    queue_.give([layer = layer_] { layer->backward(); });
  }

 private:
  StrictQueue& queue_;
  std::shared_ptr<Layer> layer_;
};

class StrictBackend final : public models::Backend {
 public:
  explicit StrictBackend(std::shared_ptr<GpuDevice> device) : device_(std::move(device)) {
    queue_.run_on_device([this] { cpu_ = models::cpu_backend(1); });
  }

  Device& device() override { return *device_; }
  Stream& stream() override { return *stream_; }
  [[nodiscard]] std::string description() const override { return cpu_->description(); }
  [[nodiscard]] std::size_t fusable(std::span<const LayerSpec> layers, bool needs_input_gradient) const override {
    return cpu_->fusable(layers, needs_input_gradient);
  }

  std::unique_ptr<Layer> make_layer(std::span<const LayerSpec> layers, std::size_t batch,
                                    const models::LayerMemory& memory) override {
    std::shared_ptr<Layer> layer;
    queue_.run_on_device([&] { layer = cpu_->make_layer(layers, batch, memory); });
    return std::make_unique<LateLayer>(queue_, std::move(layer));
  }

 private:
  std::shared_ptr<GpuDevice> device_;
  std::unique_ptr<Stream> stream_ = device_->make_stream();
  StrictQueue& queue_ = *static_cast<StrictQueue*>(stream_->handle());
  std::unique_ptr<Backend> cpu_;
};

}  // namespace
}  // namespace paceline::test

extern "C" paceline::models::Backend* paceline_gpu_backend_1(const std::shared_ptr<paceline::GpuDevice>& device,
                                                             paceline::models::Precision /*precision*/) {
  return new paceline::test::StrictBackend(device);
}
