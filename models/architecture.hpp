#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace paceline::models {

/// Of one sample. In memory, channels vary fastest.
struct Shape {
  std::size_t channels = 1;
  std::size_t height = 1;
  std::size_t width = 1;

  [[nodiscard]] std::size_t count() const { return channels * height * width; }
};

struct LayerSpec {
  enum class Kind : std::uint8_t {
    dense,
    convolution,  ///< 3×3, with a padding of 1.
    max_pool,     ///< 2×2.
    relu,
    flatten,  ///< Into PyTorch's order, in which channels vary slowest.
  };

  Kind kind = Kind::relu;
  Shape input;
  Shape output;
  std::string name;  ///< Only a layer with parameters has one. It has a weight and a bias, in that order.
};

/// With PyTorch's name and layout.
struct Parameter {
  std::string name;
  std::vector<std::size_t> shape;
  std::size_t layer = 0;
  std::size_t fan_in = 0;

  [[nodiscard]] std::size_t count() const;
};

using Architecture = std::vector<LayerSpec>;

[[nodiscard]] std::span<const std::string_view> model_names();
/// Throws Error if the model cannot take such input.
[[nodiscard]] Architecture reference_network(std::string_view name, Shape input, std::size_t classes);

[[nodiscard]] std::vector<Parameter> parameters_of(const Architecture& architecture);
/// Uniform within ±1/√fan_in, as PyTorch's layers start.
[[nodiscard]] std::vector<std::vector<float>> initial_weights(std::span<const Parameter> parameters,
                                                              std::uint64_t seed);

}  // namespace paceline::models
