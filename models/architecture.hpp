#pragma once

#include <cstdint>
#include <optional>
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

  [[nodiscard]] std::size_t pixels() const { return height * width; }
  [[nodiscard]] std::size_t count() const { return channels * pixels(); }
};

/// PyTorch's default.
constexpr float batch_norm_eps = 1e-5F;

struct LayerSpec {
  enum class Kind : std::uint8_t {
    dense,
    convolution,   ///< Padded by half its window.
    max_pool,      ///< 2×2.
    average_pool,  ///< Of the whole image.
    batch_norm,
    relu,
    flatten,  ///< Into PyTorch's order, in which channels vary slowest.
  };

  Kind kind = Kind::relu;
  Shape input;
  Shape output;
  std::string name;  ///< Only a layer with parameters has one. It has a weight, and then perhaps a bias.
  bool has_bias = true;
  std::size_t window = 3;  ///< Of a convolution, as is the stride.
  std::size_t stride = 1;
  /// The layer whose output it reads, if that is not the one before. Only a ReLU's output may have two readers.
  std::optional<std::size_t> source;
  /// A further layer, whose output a ReLU adds to its input.
  std::optional<std::size_t> shortcut;

  [[nodiscard]] std::size_t weight_count() const {
    if (name.empty()) return 0;
    if (kind == Kind::batch_norm) return output.channels;
    return output.channels * (kind == Kind::dense ? input.count() : input.channels * window * window);
  }
  [[nodiscard]] std::size_t bias_count() const { return !name.empty() && has_bias ? output.channels : 0; }
};

/// With PyTorch's name and layout.
struct Parameter {
  std::string name;
  std::vector<std::size_t> shape;
  std::size_t layer = 0;
  /// It starts uniform within `spread` of `centre`.
  float spread = 0;
  float centre = 0;

  [[nodiscard]] std::size_t count() const;
};

using Architecture = std::vector<LayerSpec>;

[[nodiscard]] std::span<const std::string_view> model_names();
/// Throws Error if the model cannot take such input. `hidden` are the widths of mlp.
[[nodiscard]] Architecture reference_network(std::string_view name, Shape input, std::size_t classes,
                                             const std::vector<std::size_t>& hidden = {512, 256});

[[nodiscard]] std::vector<Parameter> parameters_of(const Architecture& architecture);
/// The mean and the variance of each batch normalisation, which no optimizer touches.
[[nodiscard]] std::vector<Parameter> statistics_of(const Architecture& architecture);
/// As PyTorch's layers start.
[[nodiscard]] std::vector<std::vector<float>> initial_weights(std::span<const Parameter> parameters,
                                                              std::uint64_t seed);

}  // namespace paceline::models
