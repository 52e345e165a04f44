#include "models/architecture.hpp"

#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include "base/errors.hpp"

namespace paceline::models {
namespace {

using Kind = LayerSpec::Kind;

struct Builder {
  Builder& add(Kind kind, Shape output, std::string name = "") {
    layers.push_back({kind, std::exchange(shape, output), output, std::move(name)});
    return *this;
  }
  Builder& dense(std::string name, std::size_t width) { return add(Kind::dense, {width}, std::move(name)); }
  Builder& relu() { return add(Kind::relu, shape); }
  // With one channel or one pixel, both orders are the same.
  Builder& flatten() {
    return shape.channels == 1 || shape.pixels() == 1 ? *this : add(Kind::flatten, {shape.count()});
  }

  // ReLU and max pooling commute, and pooling first leaves ReLU a quarter of the work.
  Builder& convolve_and_pool(std::string name, std::size_t channels) {
    add(Kind::convolution, {channels, shape.height, shape.width}, std::move(name));
    return add(Kind::max_pool, {channels, shape.height / 2, shape.width / 2}).relu();
  }

  Builder& convolve(std::string name, std::size_t channels, std::size_t stride = 1, std::size_t window = 3) {
    add(Kind::convolution, {channels, (shape.height - 1) / stride + 1, (shape.width - 1) / stride + 1},
        std::move(name));
    layers.back().has_bias = false;  // Normalising would take it out again.
    layers.back().window = window;
    layers.back().stride = stride;
    return *this;
  }
  Builder& normalise(std::string name) { return add(Kind::batch_norm, shape, std::move(name)); }

  void residual_block(const std::string& name, std::size_t channels) {
    auto shortcut = layers.size() - 1;
    const Shape entry = shape;
    const std::size_t stride = channels == entry.channels ? 1 : 2;
    convolve(name + ".conv1", channels, stride).normalise(name + ".bn1").relu();
    convolve(name + ".conv2", channels).normalise(name + ".bn2");
    if (stride != 1) {
      const auto branch = layers.size() - 1;
      shape = entry;
      convolve(name + ".downsample.0", channels, stride, 1).layers.back().source = std::exchange(shortcut, branch);
      normalise(name + ".downsample.1");
    }
    relu().layers.back().shortcut = shortcut;
  }

  Shape shape;
  Architecture layers;
};

void require_side(std::string_view model, Shape input, std::size_t least) {
  if (input.height >= least && input.width >= least) return;
  throw input_error("the model {} needs images of at least {}x{}, and these are {}x{}; use mlp", model, least, least,
                    input.height, input.width);
}

}  // namespace

std::size_t Parameter::count() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
}

std::span<const std::string_view> model_names() {
  static constexpr std::array<std::string_view, 3> names{"mlp", "cnn", "resnet20"};
  return names;
}

Architecture reference_network(std::string_view name, Shape input, std::size_t classes,
                               const std::vector<std::size_t>& hidden) {
  Builder builder{input};
  if (name == "mlp") {
    builder.flatten();
    for (std::size_t at = 0; at < hidden.size(); ++at) builder.dense(fmt::format("fc{}", at + 1), hidden[at]).relu();
    return builder.dense(fmt::format("fc{}", hidden.size() + 1), classes).layers;
  }
  if (name == "cnn") {
    require_side(name, input, 4);
    builder.convolve_and_pool("conv1", 32).convolve_and_pool("conv2", 64);
    return builder.flatten().dense("fc1", 128).relu().dense("fc2", classes).layers;
  }
  check(name == "resnet20", "the model's name was checked");
  require_side(name, input, 5);  // So that even a batch of one has a variance in the last group.
  builder.convolve("conv1", 16).normalise("bn1").relu();
  for (std::size_t block = 0; block < 9; ++block) {
    builder.residual_block(fmt::format("layer{}.{}", 1 + block / 3, block % 3), std::size_t{16} << block / 3);
  }
  return builder.add(Kind::average_pool, {64}).dense("fc", classes).layers;
}

std::vector<Parameter> parameters_of(const Architecture& architecture) {
  std::vector<Parameter> parameters;
  for (std::size_t index = 0; index < architecture.size(); ++index) {
    const LayerSpec& layer = architecture[index];
    if (layer.name.empty()) continue;
    const auto outputs = layer.output.channels;
    const auto fan_in = layer.weight_count() / outputs;
    Parameter weight{layer.name + ".weight", {outputs, fan_in}, index, 1 / std::sqrt(static_cast<float>(fan_in))};
    if (layer.kind == Kind::convolution) weight.shape = {outputs, layer.input.channels, layer.window, layer.window};
    if (layer.kind == Kind::batch_norm) weight = {weight.name, {outputs}, index, 0, 1};
    parameters.push_back(weight);
    if (layer.has_bias) parameters.push_back({layer.name + ".bias", {outputs}, index, weight.spread});
  }
  return parameters;
}

std::vector<Parameter> statistics_of(const Architecture& architecture) {
  std::vector<Parameter> statistics;
  for (std::size_t index = 0; index < architecture.size(); ++index) {
    const LayerSpec& layer = architecture[index];
    if (layer.kind != Kind::batch_norm) continue;
    statistics.push_back({layer.name + ".running_mean", {layer.output.channels}, index});
    statistics.push_back({layer.name + ".running_var", {layer.output.channels}, index});
  }
  return statistics;
}

std::vector<std::vector<float>> initial_weights(std::span<const Parameter> parameters, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<std::vector<float>> tensors;
  for (const Parameter& parameter : parameters) {
    std::uniform_real_distribution<float> uniform(-parameter.spread, parameter.spread);
    for (float& value : tensors.emplace_back(parameter.count())) value = parameter.centre + uniform(random);
  }
  return tensors;
}

}  // namespace paceline::models
