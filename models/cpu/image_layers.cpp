#include "models/cpu/image_layers.hpp"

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

auto describe_pooling(const auto& make, const auto&... head) {
  const Dims two{2, 2};
  const Dims none{0, 0};
#if DNNL_VERSION_MAJOR < 3
  return make(head..., two, two, none, none);
#else
  return make(head..., two, two, /*dilation=*/none, none, none);
#endif
}

Dims dims_of(std::initializer_list<std::size_t> sizes) { return {sizes.begin(), sizes.end()}; }

Memory::desc floats(const Dims& dims, Tag tag) { return {dims, Memory::data_type::f32, tag}; }

Memory::desc images(std::size_t batch, const Shape& shape, Tag tag = Tag::nhwc) {
  return floats(dims_of({batch, shape.channels, shape.height, shape.width}), tag);
}

// A layer as two fixed lists of primitives.
class PrimitiveLayer final : public Layer {
 public:
  using Pass = std::vector<std::pair<dnnl::primitive, Arguments>>;

  void forward() override { run(forward_pass); }
  void backward() override { run(backward_pass); }

  [[nodiscard]] Memory at(const Memory::desc& layout, const float* data) const {
    return {layout, engine, const_cast<float*>(data)};  // oneDNN has no const memory.
  }

  static void add_reorder(Pass& pass, const Memory& from, const Memory& to) {
    pass.emplace_back(dnnl::reorder(from, to), Arguments{{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}});
  }

  // `source` in the layout that a kernel wants, packed at this point of the pass.
  Memory packed(Pass& pass, const Memory& source, const Memory::desc& layout) const {
    Memory result(layout, engine);
    add_reorder(pass, source, result);
    return result;
  }

  dnnl::engine engine{dnnl::engine::kind::cpu, 0};
  Pass forward_pass;
  Pass backward_pass;

 private:
  void run(const Pass& pass) {
    [[maybe_unused]] const FlushDenormals flush;
    for (const auto& [primitive, arguments] : pass) primitive.execute(stream_, arguments);
    stream_.wait();
  }

  dnnl::stream stream_{engine};
};

}  // namespace

// The filters stay in PyTorch's layout in the table, and each pass packs them for its kernel, as a matrix product does
// inside. The forward and backward kernels want different packings, so no one stored layout would save this.
std::unique_ptr<Layer> convolution(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  auto layer = std::make_unique<PrimitiveLayer>();
  const auto input = images(batch, spec.input);
  const auto output = images(batch, spec.output);
  const auto filter_dims = dims_of({spec.output.channels, spec.input.channels, 3, 3});
  const auto stored = floats(filter_dims, Tag::oihw);
  const auto chosen = floats(filter_dims, Tag::any);
  const auto bias = floats(dims_of({spec.output.channels}), Tag::a);
  const auto direct = dnnl::algorithm::convolution_direct;
  const Dims one{1, 1};
  const auto source = layer->at(input, memory.input);
  const auto filters = layer->at(stored, memory.weight.weights);

  const auto forward = descriptor_maker<dnnl::convolution_forward>(layer->engine)(
      dnnl::prop_kind::forward_training, direct, input, chosen, bias, output, one, one, one);
  Arguments arguments{{DNNL_ARG_SRC, source},
                      {DNNL_ARG_WEIGHTS, layer->packed(layer->forward_pass, filters, forward.weights_desc())},
                      {DNNL_ARG_BIAS, layer->at(bias, memory.bias.weights)},
                      {DNNL_ARG_DST, layer->at(output, memory.output)}};
  layer->forward_pass.emplace_back(dnnl::convolution_forward(forward), arguments);
  if (memory.output_gradient == nullptr) return layer;

  const auto output_gradient = layer->at(output, memory.output_gradient);
  if (memory.input_gradient != nullptr) {
    const auto to_input = descriptor_maker<dnnl::convolution_backward_data>(layer->engine, forward)(
        direct, input, chosen, output, one, one, one);
    arguments = {{DNNL_ARG_DIFF_DST, output_gradient},
                 {DNNL_ARG_WEIGHTS, layer->packed(layer->backward_pass, filters, to_input.weights_desc())},
                 {DNNL_ARG_DIFF_SRC, layer->at(input, memory.input_gradient)}};
    layer->backward_pass.emplace_back(dnnl::convolution_backward_data(to_input), arguments);
  }

  const auto to_filters = descriptor_maker<dnnl::convolution_backward_weights>(layer->engine, forward)(
      direct, input, chosen, bias, output, one, one, one);
  const Memory filter_gradient(to_filters.diff_weights_desc(), layer->engine);
  arguments = {{DNNL_ARG_SRC, source},
               {DNNL_ARG_DIFF_DST, output_gradient},
               {DNNL_ARG_DIFF_WEIGHTS, filter_gradient},
               {DNNL_ARG_DIFF_BIAS, layer->at(bias, memory.bias.gradient)}};
  layer->backward_pass.emplace_back(dnnl::convolution_backward_weights(to_filters), arguments);
  PrimitiveLayer::add_reorder(layer->backward_pass, filter_gradient, layer->at(stored, memory.weight.gradient));
  return layer;
}

std::unique_ptr<Layer> max_pool(const LayerSpec& spec, std::size_t batch, const LayerMemory& memory) {
  auto layer = std::make_unique<PrimitiveLayer>();
  const auto input = images(batch, spec.input);
  const auto output = images(batch, spec.output);
  const auto largest = dnnl::algorithm::pooling_max;
  const auto forward = describe_pooling(descriptor_maker<dnnl::pooling_forward>(layer->engine),
                                        dnnl::prop_kind::forward_training, largest, input, output);
  const Memory winners(forward.workspace_desc(), layer->engine);
  layer->forward_pass.emplace_back(dnnl::pooling_forward(forward),
                                   Arguments{{DNNL_ARG_SRC, layer->at(input, memory.input)},
                                             {DNNL_ARG_DST, layer->at(output, memory.output)},
                                             {DNNL_ARG_WORKSPACE, winners}});
  if (memory.input_gradient == nullptr) return layer;
  const auto backward =
      describe_pooling(descriptor_maker<dnnl::pooling_backward>(layer->engine, forward), largest, input, output);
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
