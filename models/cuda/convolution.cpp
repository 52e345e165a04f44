#include <algorithm>

#include "models/cuda/descriptors.hpp"
#include "models/cuda/layers.hpp"

namespace paceline::models::cuda {
namespace {

// Room for every algorithm with every kind of arithmetic.
constexpr int most_candidates = 32;
// An algorithm that wants more is taken only if there is no other.
constexpr std::size_t modest_workspace_bytes = std::size_t{256} << 20;

// Goes by cuDNN's heuristics and not by timing, and prefers an algorithm that adds in a fixed order, so that a run
// repeats its bits. The heuristics may have another precision in mind, so the workspace is asked for again, which also
// shows whether the algorithm takes our descriptors.
template <class Candidate, class List, class Size, class... Descriptors>
auto choose(Context& context, List list, Size size, Descriptors... descriptors) {
  std::array<Candidate, most_candidates> all{};
  int count = 0;
  require(list(context.cudnn(), descriptors..., most_candidates, &count, all.data()),
          "list a convolution's algorithms");
  std::vector<Candidate> usable;
  auto status = CUDNN_STATUS_NOT_SUPPORTED;
  for (Candidate candidate : std::span(all).first(static_cast<std::size_t>(count))) {
    if (candidate.status != CUDNN_STATUS_SUCCESS) continue;
    status = size(context.cudnn(), descriptors..., candidate.algo, &candidate.memory);
    if (status == CUDNN_STATUS_SUCCESS) usable.push_back(candidate);
  }
  if (usable.empty()) require(status, "find an algorithm for a convolution");
  const Candidate best = std::ranges::min(usable, {}, [](const Candidate& candidate) {
    return std::pair(candidate.memory > modest_workspace_bytes, candidate.determinism != CUDNN_DETERMINISTIC);
  });
  context.reserve_workspace(best.memory);
  return best.algo;
}

// With channels varying fastest in the images, cuDNN wants them so in the filters too. The table has PyTorch's layout,
// so the forward pass transposes the filters, and the backward pass their gradient.
class Convolution final : public GpuLayer {
 public:
  Convolution(Context& shared, const LayerSpec& description, std::size_t samples, const LayerMemory& memory)
      : GpuLayer(shared, description, samples, memory),
        to_output_(choose<cudnnConvolutionFwdAlgoPerf_t>(context, cudnnGetConvolutionForwardAlgorithm_v7,
                                                         cudnnGetConvolutionForwardWorkspaceSize, is_.input.get(),
                                                         is_.filters.get(), is_.convolution.get(), is_.output.get())),
        to_filters_(choose<cudnnConvolutionBwdFilterAlgoPerf_t>(
            context, cudnnGetConvolutionBackwardFilterAlgorithm_v7, cudnnGetConvolutionBackwardFilterWorkspaceSize,
            is_.input.get(), is_.output.get(), is_.convolution.get(), is_.filters.get())) {
    if (at.input_gradient == nullptr) return;
    to_input_ = choose<cudnnConvolutionBwdDataAlgoPerf_t>(
        context, cudnnGetConvolutionBackwardDataAlgorithm_v7, cudnnGetConvolutionBackwardDataWorkspaceSize,
        is_.filters.get(), is_.output.get(), is_.convolution.get(), is_.input.get());
  }

  void forward(Pass /*pass*/) override {
    const auto& workspace = context.workspace();
    context.stream().run(filters_.count,
                         kernels::Transpose{at.weight.weights, filters_.data(), spec.input.channels, taps_});
    require(cudnnConvolutionForward(context.cudnn(), &one, is_.input.get(), at.input, is_.filters.get(),
                                    filters_.data(), is_.convolution.get(), to_output_, workspace.data(),
                                    workspace.count, &zero, is_.output.get(), at.output),
            "convolve");
    add_bias();
  }

  void backward() override {
    const auto& workspace = context.workspace();
    if (at.input_gradient != nullptr) {
      require(cudnnConvolutionBackwardData(context.cudnn(), &one, is_.filters.get(), filters_.data(), is_.output.get(),
                                           at.output_gradient, is_.convolution.get(), to_input_, workspace.data(),
                                           workspace.count, &zero, is_.input.get(), at.input_gradient),
              "find a convolution's input gradient");
    }
    require(cudnnConvolutionBackwardFilter(context.cudnn(), &one, is_.input.get(), at.input, is_.output.get(),
                                           at.output_gradient, is_.convolution.get(), to_filters_, workspace.data(),
                                           workspace.count, &zero, is_.filters.get(), filter_gradient_.data()),
            "find a convolution's filter gradient");
    context.stream().run(filters_.count,
                         kernels::Transpose{filter_gradient_.data(), at.weight.gradient, taps_, spec.input.channels});
    sum_bias_gradient();
  }

 private:
  ConvolutionDescriptors is_{spec, batch, context.precision()};
  std::size_t taps_ = spec.window * spec.window;
  Array<float> filters_ = context.device().allocate<float>(spec.weight_count());
  Array<float> filter_gradient_ = context.device().allocate<float>(spec.weight_count());
  cudnnConvolutionFwdAlgo_t to_output_;
  cudnnConvolutionBwdFilterAlgo_t to_filters_;
  cudnnConvolutionBwdDataAlgo_t to_input_{};
};

}  // namespace

std::unique_ptr<Layer> convolution(Context& context, const LayerSpec& spec, std::size_t batch,
                                   const LayerMemory& memory) {
  return std::make_unique<Convolution>(context, spec, batch, memory);
}

}  // namespace paceline::models::cuda
