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
  // With one channel, both orders are the same.
  Builder& flatten() { return shape.channels == 1 ? *this : add(Kind::flatten, {shape.count()}); }

  // ReLU and max pooling commute, and pooling first leaves ReLU a quarter of the work.
  Builder& convolve_and_pool(std::string name, std::size_t channels) {
    add(Kind::convolution, {channels, shape.height, shape.width}, std::move(name));
    return add(Kind::max_pool, {channels, shape.height / 2, shape.width / 2}).relu();
  }

  Shape shape;
  Architecture layers;
};

}  // namespace

std::size_t Parameter::count() const {
  return std::accumulate(shape.begin(), shape.end(), std::size_t{1}, std::multiplies());
}

std::span<const std::string_view> model_names() {
  static constexpr std::array<std::string_view, 2> names{"mlp", "cnn"};
  return names;
}

Architecture reference_network(std::string_view name, Shape input, std::size_t classes) {
  Builder builder{input};
  if (name == "mlp") {
    return builder.flatten().dense("fc1", 512).relu().dense("fc2", 256).relu().dense("fc3", classes).layers;
  }
  check(name == "cnn", "the model's name was checked");
  if (input.height < 4 || input.width < 4) {
    throw input_error("the model cnn needs images of at least 4x4, and these are {}x{}; use mlp", input.height,
                      input.width);
  }
  builder.convolve_and_pool("conv1", 32).convolve_and_pool("conv2", 64);
  return builder.flatten().dense("fc1", 128).relu().dense("fc2", classes).layers;
}

std::vector<Parameter> parameters_of(const Architecture& architecture) {
  std::vector<Parameter> parameters;
  for (std::size_t index = 0; index < architecture.size(); ++index) {
    const LayerSpec& layer = architecture[index];
    if (layer.name.empty()) continue;
    const auto outputs = layer.output.channels;
    Parameter weight{layer.name + ".weight", {outputs, layer.input.count()}, index};
    if (layer.kind == Kind::convolution) weight.shape = {outputs, layer.input.channels, 3, 3};
    weight.fan_in = weight.count() / outputs;
    parameters.push_back(weight);
    parameters.push_back({layer.name + ".bias", {outputs}, index, weight.fan_in});
  }
  return parameters;
}

std::vector<std::vector<float>> initial_weights(std::span<const Parameter> parameters, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<std::vector<float>> tensors;
  for (const Parameter& parameter : parameters) {
    const float limit = 1 / std::sqrt(static_cast<float>(parameter.fan_in));
    std::uniform_real_distribution<float> uniform(-limit, limit);
    for (float& value : tensors.emplace_back(parameter.count())) value = uniform(random);
  }
  return tensors;
}

}  // namespace paceline::models
