#include "models/cpu/image_layers.hpp"

#include <array>
#include <unordered_map>

#include <oneapi/dnnl/dnnl.hpp>

#include "kernels/denormals.hpp"

namespace paceline::models::cpu {
namespace {

using Memory = dnnl::memory;
using Dims = Memory::dims;
using Tag = Memory::format_tag;
using Arguments = std::unordered_map<int, Memory>;

// Version 2 makes a primitive's descriptor from an operation's; version 3 makes it from the same settings directly.
template <class Primitive, class... Hint>
auto descriptor_maker(const dnnl::engine& engine, const Hint&... hint) {
  return [=](const auto&... settings) {
#if DNNL_VERSION_MAJOR < 3
    return typename Primitive::primitive_desc(typename Primitive::desc(settings...), engine, hint...);
#else
    return typename Primitive::primitive_desc(engine, settings..., hint...);
#endif
  };
}

auto describe_pooling(const auto& make, const Dims& window, const auto&... head) {
  const Dims none{0, 0};
#if DNNL_VERSION_MAJOR < 3
  return make(head..., window, window, none, none);
#else
  return make(head..., window, window, /*dilation=*/none, none, none);
#endif
}

// Version 3 is also told the output's layout.
auto describe_batch_norm(const auto& make, dnnl::prop_kind kind, dnnl::normalization_flags flags,
                         const auto&... layouts) {
  flags |= dnnl::normalization_flags::use_scale | dnnl::normalization_flags::use_shift;
#if DNNL_VERSION_MAJOR < 3
  return make(kind, layouts..., batch_norm_eps, flags);
#else
  return make(kind, layouts..., std::array{layouts...}[0], batch_norm_eps, flags);
#endif
}

Dims dims_of(std::initializer_list<std::size_t> sizes) { return {sizes.begin(), sizes.end()}; }

Memory::desc floats(const Dims& dims, Tag tag) { return {dims, Memory::data_type::f32, tag}; }

Memory::desc images(std::size_t batch, const Shape& shape, Tag tag = Tag::nhwc) {
  return floats(dims_of({batch, shape.channels, shape.height, shape.width}), tag);
}

// A layer as two fixed lists of primitives.
class PrimitiveLayer : public Layer {
 public:
  using Program = std::vector<std::pair<dnnl::primitive, Arguments>>;

  void forward(Pass /*pass*/) override { run(forward_pass); }
  void backward() override { run(backward_pass); }

  [[nodiscard]] Memory at(const Memory::desc& layout, const float* data) const {
    return {layout, engine, const_cast<float*>(data)};  // oneDNN has no const memory.
  }

  static void add_reorder(Program& pass, const Memory& from, const Memory& to) {
    pass.emplace_back(dnnl::reorder(from, to), Arguments{{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  // `source` in the layout that a kernel wants, packed at this point of the pass.
  Memory packed(Program& pass, const Memory& source, const Memory::desc& layout) const {
    Memory result(layout, engine);
    add_reorder(pass, source, result);
    return result;
  }

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  Program forward_pass;
  Program backward_pass;

 protected:
  void run(const Program& pass) {
    [[maybe_unused]] const FlushDenormals flush;
    for (const auto& [primitive, arguments] : pass) primitive.execute(stream_, arguments);
    stream_.wait();
  }

 private:
  dnnl::stream stream_{engine};
};

class BatchNorm final : public PrimitiveLayer {
 public:
  BatchNorm(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory)
      : at_(memory),
        values_each_(static_cast<float>(batch * spec.input.pixels())),
        mean_(spec.input.channels),
        variance_(spec.input.channels) {
    using Forward = dnnl::batch_normalization_forward;
    using Backward = dnnl::batch_normalization_backward;
    const auto layout = images(batch, spec.input);
    const auto channels = floats(dims_of({spec.input.channels}), Tag::a);
    const auto plain = dnnl::normalization_flags::none;
    Arguments arguments{{DNNL_ARG_SRC, at(layout, memory.input)},
                        {DNNL_ARG_DST, at(layout, memory.output)},
                        {DNNL_ARG_SCALE, at(channels, memory.weight.weights)},
                        {DNNL_ARG_SHIFT, at(channels, memory.bias.weights)},
                        {DNNL_ARG_MEAN, at(channels, memory.mean)},
                        {DNNL_ARG_VARIANCE, at(channels, memory.variance)}};
    evaluation_pass_.emplace_back(
        Forward(describe_batch_norm(descriptor_maker<Forward>(engine), dnnl::prop_kind::forward_inference,
                                    dnnl::normalization_flags::use_global_stats, layout)),
        arguments);

    arguments[DNNL_ARG_MEAN] = at(channels, mean_.data());
    arguments[DNNL_ARG_VARIANCE] = at(channels, variance_.data());
    const auto training =
        describe_batch_norm(descriptor_maker<Forward>(engine), dnnl::prop_kind::forward_training, plain, layout);
    forward_pass.emplace_back(Forward(training), arguments);

    arguments.erase(DNNL_ARG_DST);
    arguments.erase(DNNL_ARG_SHIFT);
    arguments.insert({{DNNL_ARG_DIFF_DST, at(layout, memory.output_gradient)},
                      {DNNL_ARG_DIFF_SRC, at(layout, memory.input_gradient)},
                      {DNNL_ARG_DIFF_SCALE, at(channels, memory.weight.gradient)},
                      {DNNL_ARG_DIFF_SHIFT, at(channels, memory.bias.gradient)}});
#if DNNL_VERSION_MAJOR < 3
    arguments[DNNL_ARG_SHIFT] = at(channels, memory.bias.weights);  // It insists on this, and does not read it.
#endif
    backward_pass.emplace_back(Backward(describe_batch_norm(descriptor_maker<Backward>(engine, training),
                                                            dnnl::prop_kind::backward, plain, layout, layout)),
                               arguments);
  }

  void forward(Pass pass) override {
    run(pass.evaluates ? evaluation_pass_ : forward_pass);
    for (std::size_t channel = 0; !pass.evaluates && pass.share > 0 && channel < mean_.size(); ++channel) {
      const float unbiased = variance_[channel] * values_each_ / (values_each_ - 1);
      at_.mean[channel] = (1 - pass.share) * at_.mean[channel] + pass.share * mean_[channel];
      at_.variance[channel] = (1 - pass.share) * at_.variance[channel] + pass.share * unbiased;
    }
  }

 private:
  LayerMemory at_;
  float values_each_;
  std::vector<float> mean_;  // Of the last batch.
  std::vector<float> variance_;
  Program evaluation_pass_;
};

}  // namespace

// The filters stay in PyTorch's layout in the table, and each pass packs them for its kernel, as a matrix product does
// inside. The forward and backward kernels want different packings, so no one stored layout would save this.
std::unique_ptr<Layer> convolution(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  auto layer = std::make_unique<PrimitiveLayer>();
  const auto input = images(batch, spec.input);
  const auto output = images(batch, spec.output);
  const auto filter_dims = dims_of({spec.output.channels, spec.input.channels, spec.window, spec.window});
  const auto stored = floats(filter_dims, Tag::oihw);
  const auto chosen = floats(filter_dims, Tag::any);
  const auto bias = spec.has_bias ? floats(dims_of({spec.output.channels}), Tag::a) : Memory::desc();
  const auto direct = dnnl::algorithm::convolution_direct;
  const auto stride = dims_of({spec.stride, spec.stride});
  const auto padding = dims_of({spec.window / 2, spec.window / 2});
  const auto source = layer->at(input, memory.input);
  const auto filters = layer->at(stored, memory.weight.weights);

  const auto forward = descriptor_maker<dnnl::convolution_forward>(layer->engine)(
      dnnl::prop_kind::forward_training, direct, input, chosen, bias, output, stride, padding, padding);
  Arguments arguments{{DNNL_ARG_SRC, source},
                      {DNNL_ARG_WEIGHTS, layer->packed(layer->forward_pass, filters, forward.weights_desc())},
                      {DNNL_ARG_DST, layer->at(output, memory.output)}};
  if (spec.has_bias) arguments[DNNL_ARG_BIAS] = layer->at(bias, memory.bias.weights);
  layer->forward_pass.emplace_back(dnnl::convolution_forward(forward), arguments);
  if (memory.output_gradient == nullptr) return layer;

  const auto output_gradient = layer->at(output, memory.output_gradient);
  if (memory.input_gradient != nullptr) {
    const auto to_input = descriptor_maker<dnnl::convolution_backward_data>(layer->engine, forward)(
        direct, input, chosen, output, stride, padding, padding);
    arguments = {{DNNL_ARG_DIFF_DST, output_gradient},
                 {DNNL_ARG_WEIGHTS, layer->packed(layer->backward_pass, filters, to_input.weights_desc())},
                 {DNNL_ARG_DIFF_SRC, layer->at(input, memory.input_gradient)}};
    layer->backward_pass.emplace_back(dnnl::convolution_backward_data(to_input), arguments);
  }

  const auto to_filters = descriptor_maker<dnnl::convolution_backward_weights>(layer->engine, forward)(
      direct, input, chosen, bias, output, stride, padding, padding);
  const Memory filter_gradient(to_filters.diff_weights_desc(), layer->engine);
  arguments = {{DNNL_ARG_SRC, source}, {DNNL_ARG_DIFF_DST, output_gradient}, {DNNL_ARG_DIFF_WEIGHTS, filter_gradient}};
  if (spec.has_bias) arguments[DNNL_ARG_DIFF_BIAS] = layer->at(bias, memory.bias.gradient);
  layer->backward_pass.emplace_back(dnnl::convolution_backward_weights(to_filters), arguments);
  PrimitiveLayer::add_reorder(layer->backward_pass, filter_gradient, layer->at(stored, memory.weight.gradient));
  return layer;
}

std::unique_ptr<Layer> batch_norm(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  return std::make_unique<BatchNorm>(spec, batch, memory);
}

std::unique_ptr<Layer> pooling(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  auto layer = std::make_unique<PrimitiveLayer>();
  const auto input = images(batch, spec.input);
  const auto output = images(batch, spec.output);
  const bool is_max = spec.kind == LayerSpec::Kind::max_pool;
  const auto kind = is_max ? dnnl::algorithm::pooling_max : dnnl::algorithm::pooling_avg_include_padding;
  const auto window = is_max ? Dims{2, 2} : dims_of({spec.input.height, spec.input.width});
  const auto forward = describe_pooling(descriptor_maker<dnnl::pooling_forward>(layer->engine), window,
                                        dnnl::prop_kind::forward_training, kind, input, output);
  const Memory winners(forward.workspace_desc(), layer->engine);
  layer->forward_pass.emplace_back(dnnl::pooling_forward(forward),
                                   Arguments{{DNNL_ARG_SRC, layer->at(input, memory.input)},
                                             {DNNL_ARG_DST, layer->at(output, memory.output)},
                                             {DNNL_ARG_WORKSPACE, winners}});
  if (memory.input_gradient == nullptr) return layer;
  const auto backward =
      describe_pooling(descriptor_maker<dnnl::pooling_backward>(layer->engine, forward), window, kind, input, output);
  layer->backward_pass.emplace_back(dnnl::pooling_backward(backward),
                                    Arguments{{DNNL_ARG_DIFF_DST, layer->at(output, memory.output_gradient)},
                                              {DNNL_ARG_DIFF_SRC, layer->at(input, memory.input_gradient)},
                                              {DNNL_ARG_WORKSPACE, winners}});
  return layer;
}

std::unique_ptr<Layer> flatten(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  auto layer = std::make_unique<PrimitiveLayer>();
  const auto ours = images(batch, spec.input);
  const auto flat = images(batch, spec.input, Tag::nchw);
  PrimitiveLayer::add_reorder(layer->forward_pass, layer->at(ours, memory.input), layer->at(flat, memory.output));
  if (memory.input_gradient == nullptr) return layer;
  PrimitiveLayer::add_reorder(layer->backward_pass, layer->at(flat, memory.output_gradient),
                              layer->at(ours, memory.input_gradient));
  return layer;
}

}  // namespace paceline::models::cpu
