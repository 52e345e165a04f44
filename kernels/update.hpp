#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <variant>

/// Update rules as one vector pass, chosen for the processor at run time. Each element's result depends on nothing but
/// its own inputs, so how a tensor is cut never changes a bit.
namespace paceline::kernels {

/// w = g
struct SumStep {};

/// w += g
struct AddStep {};

/// g += weight_decay w; m = momentum m + g; w -= rate (nesterov ? g + momentum m : m). Without momentum, no state.
struct SgdStep {
  float rate = 0;
  float momentum = 0;
  float weight_decay = 0;
  bool nesterov = false;
};

/// g += weight_decay w; m and v follow g and g²; w = shrink w - rate m / (√v root_correction + eps).
struct AdamStep {
  float rate = 0;
  float first_share = 0;   ///< 1 - beta1
  float second_share = 0;  ///< 1 - beta2
  float root_correction = 1;
  float eps = 0;
  float weight_decay = 0;
  float shrink = 1;
};

/// g += weight_decay w; s += g²; w -= rate g / (√s + eps).
struct AdaGradStep {
  float rate = 0;
  float eps = 0;
  float weight_decay = 0;
};

using UpdateStep = std::variant<SumStep, AddStep, SgdStep, AdamStep, AdaGradStep>;

struct Term {
  const float* values = nullptr;
  float weight = 1;
};

struct Operands {
  std::span<const Term> terms;  ///< g is their weighted sum, in this order. At least one.
  const float* weights = nullptr;
  float* new_weights = nullptr;   ///< May be `weights`.
  std::array<float*, 2> state{};  ///< Updated in place: m and v, m, or s.
  std::size_t count = 0;
};

/// Returns the peak of the weights and state that it wrote.
float update(const UpdateStep& step, const Operands& operands);

/// The largest magnitude, or NaN if there is one.
[[nodiscard]] float peak(std::span<const float> values);

/// The instruction set that the kernels use on this processor.
[[nodiscard]] std::string_view vector_target();

}  // namespace paceline::kernels
