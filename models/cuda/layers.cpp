#include "models/cuda/layers.hpp"

#include "models/cuda/descriptors.hpp"

namespace paceline::models::cuda {
namespace {

// Our matrices are row-major, so cuBLAS sees each as its transpose, and each product is written the other way round.
class Dense final : public GpuLayer {
 public:
  using GpuLayer::GpuLayer;

  // Yᵀ = W Xᵀ
  void forward(Pass /*pass*/) override {
    require(cublasSgemm(context.cublas(), CUBLAS_OP_T, CUBLAS_OP_N, outputs_, rows_, inputs_, &one, at.weight.weights,
                        inputs_, at.input, inputs_, &zero, at.output, outputs_),
            "run a dense layer");
    add_bias();
  }

  // dXᵀ = Wᵀ dYᵀ, and dWᵀ = Xᵀ dY
  void backward() override {
    if (at.input_gradient != nullptr) {
      require(cublasSgemm(context.cublas(), CUBLAS_OP_N, CUBLAS_OP_N, inputs_, rows_, outputs_, &one, at.weight.weights,
                          inputs_, at.output_gradient, outputs_, &zero, at.input_gradient, inputs_),
              "find a dense layer's input gradient");
    }
    require(cublasSgemm(context.cublas(), CUBLAS_OP_N, CUBLAS_OP_T, inputs_, outputs_, rows_, &one, at.input, inputs_,
                        at.output_gradient, outputs_, &zero, at.weight.gradient, inputs_),
            "find a dense layer's weight gradient");
    sum_bias_gradient();
  }

 private:
  int rows_ = narrow(batch);
  int inputs_ = narrow(spec.input.count());
  int outputs_ = narrow(spec.output.count());
};

class Pooling final : public GpuLayer {
 public:
  using GpuLayer::GpuLayer;

  void forward(Pass /*pass*/) override {
    require(cudnnPoolingForward(context.cudnn(), is_.pooling.get(), &one, is_.input.get(), at.input, &zero,
                                is_.output.get(), at.output),
            "pool");
  }

  void backward() override {
    if (at.input_gradient == nullptr) return;
    require(
        cudnnPoolingBackward(context.cudnn(), is_.pooling.get(), &one, is_.output.get(), at.output, is_.output.get(),
                             at.output_gradient, is_.input.get(), at.input, &zero, is_.input.get(), at.input_gradient),
        "find a pooling's gradient");
  }

 private:
  PoolingDescriptors is_{spec, batch};
};

class BatchNorm final : public GpuLayer {
 public:
  BatchNorm(Context& shared, const LayerSpec& description, std::size_t samples, const LayerMemory& memory)
      : GpuLayer(shared, description, samples, memory) {
    std::size_t forward_bytes = 0;
    std::size_t backward_bytes = 0;
    std::size_t reserve_bytes = 0;
    require(
        cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(context.cudnn(), batch_norm_mode, unfused, images_,
                                                                 nullptr, images_, channels_, nullptr, &forward_bytes),
        "size a batch normalisation");
    require(cudnnGetBatchNormalizationBackwardExWorkspaceSize(context.cudnn(), batch_norm_mode, unfused, images_,
                                                              nullptr, images_, nullptr, images_, channels_, nullptr,
                                                              &backward_bytes),
            "size a batch normalisation");
    require(cudnnGetBatchNormalizationTrainingExReserveSpaceSize(context.cudnn(), batch_norm_mode, unfused, nullptr,
                                                                 images_, &reserve_bytes),
            "size a batch normalisation");
    context.reserve_workspace(std::max(forward_bytes, backward_bytes));
    reserve_ = context.device().allocate<std::byte>(reserve_bytes);
  }

  void forward(Pass pass) override {
    if (pass.evaluates) {
      return require(cudnnBatchNormalizationForwardInference(
                         context.cudnn(), CUDNN_BATCHNORM_SPATIAL, &one, &zero, images_, at.input, images_, at.output,
                         channels_, at.weight.weights, at.bias.weights, at.mean, at.variance, batch_norm_eps),
                     "normalise by the statistics");
    }
    const bool measures = pass.share > 0;
    const auto& workspace = context.workspace();
    require(cudnnBatchNormalizationForwardTrainingEx(
                context.cudnn(), batch_norm_mode, unfused, &one, &zero, images_, at.input, nullptr, nullptr, images_,
                at.output, channels_, at.weight.weights, at.bias.weights, pass.share, measures ? at.mean : nullptr,
                measures ? at.variance : nullptr, batch_norm_eps, saved_mean_.data(), saved_scale_.data(), nullptr,
                workspace.data(), workspace.count, reserve_.data(), reserve_.count),
            "normalise a batch");
  }

  void backward() override {
    check(at.input_gradient != nullptr, "a layer with parameters comes before a batch normalisation");
    const auto& workspace = context.workspace();
    require(cudnnBatchNormalizationBackwardEx(
                context.cudnn(), batch_norm_mode, unfused, &one, &zero, &one, &zero, images_, at.input, nullptr,
                nullptr, images_, at.output_gradient, nullptr, nullptr, images_, at.input_gradient, channels_,
                at.weight.weights, nullptr, at.weight.gradient, at.bias.gradient, batch_norm_eps, saved_mean_.data(),
                saved_scale_.data(), nullptr, workspace.data(), workspace.count, reserve_.data(), reserve_.count),
            "find a batch normalisation's gradient");
  }

 private:
  static constexpr auto unfused = CUDNN_BATCHNORM_OPS_BN;

  BatchNormDescriptors is_{spec, batch};
  cudnnTensorDescriptor_t images_ = is_.images.get();
  cudnnTensorDescriptor_t channels_ = is_.channels.get();
  Array<float> saved_mean_ = context.device().allocate<float>(spec.output.channels);
  Array<float> saved_scale_ = context.device().allocate<float>(spec.output.channels);
  Array<std::byte> reserve_;  // cuDNN's own, from a forward pass to its backward pass.
};

class Flatten final : public GpuLayer {
 public:
  using GpuLayer::GpuLayer;

  void forward(Pass /*pass*/) override {
    context.stream().run(batch * spec.input.count(),
                         kernels::Transpose{at.input, at.output, spec.input.pixels(), spec.input.channels});
  }

  void backward() override {
    if (at.input_gradient == nullptr) return;
    context.stream().run(batch * spec.input.count(), kernels::Transpose{at.output_gradient, at.input_gradient,
                                                                        spec.input.channels, spec.input.pixels()});
  }
};

}  // namespace

std::unique_ptr<Layer> dense(Context& context, const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  return std::make_unique<Dense>(context, spec, batch, memory);
}

std::unique_ptr<Layer> pooling(Context& context, const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  return std::make_unique<Pooling>(context, spec, batch, memory);
}

std::unique_ptr<Layer> batch_norm(Context& context, const LayerSpec& spec, std::size_t batch,
                                  const LayerMemory& memory) {
  return std::make_unique<BatchNorm>(context, spec, batch, memory);
}

std::unique_ptr<Layer> flatten(Context& context, const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  return std::make_unique<Flatten>(context, spec, batch, memory);
}

}  // namespace paceline::models::cuda
