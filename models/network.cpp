#include "models/network.hpp"

#include "base/errors.hpp"

namespace paceline::models {
namespace {

std::size_t statistics_count(const Architecture& architecture) {
  std::size_t count = 0;
  for (const Parameter& statistic : statistics_of(architecture)) count += statistic.count();
  return count;
}

}  // namespace

Network::Network(const Architecture& architecture, Backend& backend, std::size_t batch,
                 std::span<const Binding> parameters)
    : backend_(backend),
      batch_(batch),
      inputs_(backend.device().allocate<float>(batch * architecture.front().input.count())),
      labels_(backend.device().allocate<std::uint32_t>(batch)),
      scores_(backend.device().allocate<kernels::SampleScore>(batch)),
      host_scores_(backend.device().allocate<kernels::SampleScore>(batch, Device::Side::host)),
      statistics_(backend.device().allocate<float>(statistics_count(architecture))),
      host_statistics_(backend.device().allocate<float>(statistics_.count, Device::Side::host)),
      results_(backend.device().make_event()) {
  std::vector<std::size_t> stage_of;  // By layer.
  const auto read = [&](std::size_t layer, const float* gradient) {
    Stage& stage = stages_[stage_of.at(layer)];
    const bool is_first = stage.memory.output_gradient == nullptr;
    check(is_first || stage.layers.front().kind == LayerSpec::Kind::relu, "only a ReLU has two readers");
    (is_first ? stage.memory.output_gradient : stage.memory.second_output_gradient) = gradient;
    return stage.memory.output;
  };

  std::size_t bound = 0;
  float* statistics = statistics_.data();
  for (std::span rest(architecture); !rest.empty(); rest = rest.subspan(stages_.back().layers.size())) {
    Stage stage{.layers = rest.first(backend.fusable(rest, bound > 0)), .first_parameter = bound};
    const LayerSpec& spec = rest.front();
    LayerMemory& memory = stage.memory;
    memory.output = allocate(batch * stage.layers.back().output.count());
    if (bound > 0) memory.input_gradient = allocate(batch * spec.input.count());
    memory.input =
        stages_.empty() ? inputs_.data() : read(spec.source.value_or(stage_of.size() - 1), memory.input_gradient);
    if (spec.shortcut) memory.addend = read(*spec.shortcut, memory.input_gradient);
    const auto bind = [&] {
      check(bound < parameters.size(), "every parameter is bound");
      return parameters[bound++];
    };
    if (spec.weight_count() > 0) memory.weight = bind();
    if (spec.bias_count() > 0) memory.bias = bind();
    if (spec.kind == LayerSpec::Kind::batch_norm) {
      memory.mean = std::exchange(statistics, statistics + spec.output.channels);
      memory.variance = std::exchange(statistics, statistics + spec.output.channels);
    }
    stage.parameter_end = bound;
    stage_of.insert(stage_of.end(), stage.layers.size(), stages_.size());
    stages_.push_back(std::move(stage));
  }
  const auto count = batch * architecture.back().output.count();
  logits_gradient_ = allocate(count);
  logits_ = {read(architecture.size() - 1, logits_gradient_), count};
  for (Stage& stage : stages_) stage.layer = backend.make_layer(stage.layers, batch, stage.memory);
}

float* Network::allocate(std::size_t count) {
  return memory_.emplace_back(backend_.device().allocate<float>(count)).data();
}

void Network::forward(std::size_t samples, Pass pass, const float* weights) {
  check(samples > 0 && samples <= batch_, "the samples fit the batch");
  samples_ = samples;
  for (const Stage& stage : stages_) stage.layer->forward(pass);
  Stream& stream = backend_.stream();
  stream.run(samples, kernels::CrossEntropy{logits_.data(), labels_.data(), logits_gradient_, scores_.data(),
                                            logits_.size() / batch_, 1 / static_cast<float>(samples), weights});
  copy(stream, host_scores_.span(), scores_.span());
  stream.record(*results_);
}

void Network::backward(const std::function<void(std::size_t)>& on_ready) {
  // The layers before the first with parameters have nothing to compute.
  for (auto stage = stages_.rbegin(); stage != stages_.rend() && stage->parameter_end > 0; ++stage) {
    stage->layer->backward();
    for (auto parameter = stage->first_parameter; parameter < stage->parameter_end; ++parameter) on_ready(parameter);
  }
}

void Network::wait_for_results() { results_->wait("a pass"); }

void Network::wait() {
  backend_.stream().record(*results_);
  wait_for_results();
}

Score Network::score() {
  wait_for_results();
  Score score;
  for (const auto& sample : sample_scores()) score += {sample.loss, sample.correct, 1};
  return score;
}

std::span<const float> Network::read_statistics() {
  copy(backend_.stream(), host_statistics_.span(), statistics_.span());
  wait();
  return host_statistics_.span();
}

}  // namespace paceline::models
