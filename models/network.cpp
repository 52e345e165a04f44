#include "models/network.hpp"

#include "base/errors.hpp"

namespace paceline::models {

Network::Network(const Architecture& architecture, Backend& backend, std::size_t batch,
                 std::span<const Binding> parameters)
    : backend_(backend), batch_(batch), classes_(architecture.back().output.count()) {
  input_ = logits_ = allocate(batch * architecture.front().input.count());
  std::size_t bound = 0;
  for (std::span rest(architecture); !rest.empty();) {
    const auto layers = rest.first(backend.fusable(rest, bound > 0));
    rest = rest.subspan(layers.size());
    LayerMemory memory{.input = logits_, .input_gradient = bound > 0 ? logits_gradient_ : nullptr};
    memory.output = logits_ = allocate(batch * layers.back().output.count());
    memory.output_gradient = logits_gradient_ = allocate(batch * layers.back().output.count());
    const auto first = bound;
    if (!layers.front().name.empty()) {
      check(bound + 2 <= parameters.size(), "every parameter is bound");
      memory.weight = parameters[bound++];
      memory.bias = parameters[bound++];
    }
    stages_.push_back({backend.make_layer(layers, batch, memory), first, bound});
  }
}

float* Network::allocate(std::size_t count) {
  return reinterpret_cast<float*>(memory_.emplace_back(backend_.device().allocate(count * sizeof(float))).get());
}

Score Network::forward(std::span<const float> inputs, std::span<const std::uint32_t> labels) {
  check(labels.size() <= batch_, "the samples fit the batch");
  backend_.device().copy(std::as_writable_bytes(std::span(input_, inputs.size())), std::as_bytes(inputs));
  for (const Stage& stage : stages_) stage.layer->forward();
  return backend_.cross_entropy(logits_, classes_, labels, logits_gradient_);
}

void Network::backward(const std::function<void(std::size_t)>& on_ready) {
  // The layers before the first with parameters have nothing to compute.
  for (auto stage = stages_.rbegin(); stage != stages_.rend() && stage->parameter_end > 0; ++stage) {
    stage->layer->backward();
    backend_.device().then([&on_ready, &done = *stage] {
      for (auto parameter = done.first_parameter; parameter < done.parameter_end; ++parameter) on_ready(parameter);
    });
  }
  backend_.device().synchronize();
}

}  // namespace paceline::models
