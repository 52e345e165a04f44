#include <omp.h>

#include <algorithm>
#include <cmath>

#include <oneapi/dnnl/dnnl.h>

#include "base/errors.hpp"
#include "kernels/denormals.hpp"
#include "kernels/update.hpp"
#include "models/cpu/image_layers.hpp"
#include "models/cpu/pooled_convolution.hpp"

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

  void forward() override {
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

class Relu final : public Layer {
 public:
  Relu(std::size_t count, const LayerMemory& memory) : count_(count), at_(memory) {}

  // NaN passes through, so that the loss shows it.
  void forward() override {
    std::transform(at_.input, at_.input + count_, at_.output, [](float value) { return value < 0 ? 0 : value; });
  }

  void backward() override {
    if (at_.input_gradient == nullptr) return;
    std::transform(at_.output, at_.output + count_, at_.output_gradient, at_.input_gradient,
                   [](float output, float gradient) { return output > 0 ? gradient : 0; });
  }

 private:
  std::size_t count_;
  LayerMemory at_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) { omp_set_num_threads(threads); }

  Device& device() override { return *device_; }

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
        return cpu::max_pool(spec, batch, memory);
      case LayerSpec::Kind::flatten:
        return cpu::flatten(spec, batch, memory);
      case LayerSpec::Kind::relu:
        break;
    }
    return std::make_unique<Relu>(batch * spec.output.count(), memory);
  }

  Score cross_entropy(const float* logits, std::size_t classes, std::span<const std::uint32_t> labels,
                      float* gradient) override {
    Score score{.samples = labels.size()};
    const float share = 1 / static_cast<float>(labels.size());
    for (std::size_t row = 0; row < labels.size(); ++row) {
      const std::span values(logits + row * classes, classes);
      const std::span slopes(gradient + row * classes, classes);
      const auto best = std::ranges::max_element(values);
      float sum = 0;
      for (std::size_t i = 0; i < classes; ++i) sum += slopes[i] = std::exp(values[i] - *best);
      for (float& slope : slopes) slope *= share / sum;
      slopes[labels[row]] -= share;
      score.loss += std::log(sum) + (*best - values[labels[row]]);
      score.correct += best - values.begin() == labels[row] ? 1 : 0;
    }
    return score;
  }

 private:
  int threads_;
  std::unique_ptr<Device> device_ = cpu_device();
};

}  // namespace

std::unique_ptr<Backend> open_backend(std::string_view device, int threads) {
  if (device == "cuda") throw input_error("this version of Paceline has no CUDA back end; use the device cpu or auto");
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace paceline::models
