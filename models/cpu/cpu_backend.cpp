#include <algorithm>

#include <oneapi/dnnl/dnnl.h>

#include "base/errors.hpp"
#include "kernels/denormals.hpp"
#include "kernels/update.hpp"
#include "models/cpu/image_layers.hpp"
#include "models/cpu/pooled_convolution.hpp"
#include "models/relu.hpp"

// Each Clang has an <omp.h> of its own, and Debian installs only one at a time.
extern "C" void omp_set_num_threads(int threads);

namespace paceline::models {
namespace {

// Row-major, and read either as it lies ('N') or transposed ('T').
struct Matrix {
  const float* values = nullptr;
  std::size_t row_length = 0;
  char reading = 'N';
};

// product = left × right + keep × product, which has `rows` and `columns`.
void multiply(Matrix left, Matrix right, float keep, float* product, std::size_t rows, std::size_t columns,
              std::size_t inner) {
  [[maybe_unused]] const FlushDenormals flush;
  const auto size = [](std::size_t value) { return static_cast<dnnl_dim_t>(value); };
  const auto status =
      dnnl_sgemm(left.reading, right.reading, size(rows), size(columns), size(inner), 1, left.values,
                 size(left.row_length), right.values, size(right.row_length), keep, product, size(columns));
  if (status != dnnl_success)
    throw running_error("oneDNN's matrix product failed with status {}", static_cast<int>(status));
}

// A plain matrix product reads the weights and writes their gradient in PyTorch's layout, straight in the table.
class Dense final : public Layer {
 public:
  Dense(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory)
      : batch_(batch), inputs_(spec.input.count()), outputs_(spec.output.count()), at_(memory) {}

  void forward(Pass /*pass*/) override {
    for (std::size_t row = 0; row < batch_; ++row) std::copy_n(at_.bias.weights, outputs_, at_.output + row * outputs_);
    multiply({at_.input, inputs_}, {at_.weight.weights, inputs_, 'T'}, 1, at_.output, batch_, outputs_, inputs_);
  }

  void backward() override {
    const float* from_above = at_.output_gradient;
    if (at_.input_gradient != nullptr) {
      multiply({from_above, outputs_}, {at_.weight.weights, inputs_}, 0, at_.input_gradient, batch_, inputs_, outputs_);
    }
    multiply({from_above, outputs_, 'T'}, {at_.input, inputs_}, 0, at_.weight.gradient, outputs_, inputs_, batch_);
    float* sums = at_.bias.gradient;
    std::copy_n(from_above, outputs_, sums);
    for (std::size_t row = 1; row < batch_; ++row) {
      std::transform(sums, sums + outputs_, from_above + row * outputs_, sums, std::plus());
    }
  }

 private:
  std::size_t batch_;
  std::size_t inputs_;
  std::size_t outputs_;
  LayerMemory at_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) { omp_set_num_threads(threads); }

  Device& device() override { return *device_; }
  Stream& stream() override { return *stream_; }

  [[nodiscard]] std::string description() const override {
    const auto* version = dnnl_version();
    return fmt::format("oneDNN {}.{}.{}, {}", version->major, version->minor, version->patch, kernels::vector_target());
  }

  [[nodiscard]] std::size_t fusable(std::span<const LayerSpec> layers, bool needs_input_gradient) const override {
    return std::max<std::size_t>(threads_ == 1 ? cpu::pooled_convolution_layers(layers, needs_input_gradient) : 0, 1);
  }

  std::unique_ptr<Layer> make_layer(std::span<const LayerSpec> layers, std::size_t batch,
                                    const LayerMemory& memory) override {
    const LayerSpec& spec = layers.front();
    if (layers.size() > 1) return cpu::pooled_convolution(spec, batch, memory, *device_);
    switch (spec.kind) {
      case LayerSpec::Kind::dense:
        return std::make_unique<Dense>(spec, batch, memory);
      case LayerSpec::Kind::convolution:
        return cpu::convolution(spec, batch, memory);
      case LayerSpec::Kind::max_pool:
      case LayerSpec::Kind::average_pool:
        return cpu::pooling(spec, batch, memory);
      case LayerSpec::Kind::batch_norm:
        return cpu::batch_norm(spec, batch, memory);
      case LayerSpec::Kind::flatten:
        return cpu::flatten(spec, batch, memory);
      case LayerSpec::Kind::relu:
        break;
    }
    return std::make_unique<Relu>(*stream_, batch * spec.output.count(), memory);
  }

 private:
  int threads_;
  std::unique_ptr<Device> device_ = cpu_device();
  std::unique_ptr<Stream> stream_ = device_->make_stream();
};

}  // namespace

std::unique_ptr<Backend> cpu_backend(int threads) { return std::make_unique<CpuBackend>(threads); }

}  // namespace paceline::models
