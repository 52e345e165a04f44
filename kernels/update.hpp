#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string_view>
#include <variant>

#include "kernels/update_steps.hpp"

/// Update rules as one vector pass, chosen for the processor at run time. Each element's result depends on nothing but
/// its own inputs, so how a tensor is cut never changes a bit.
namespace paceline::kernels {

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
