#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <span>
#include <string_view>
#include <variant>

#include "kernels/update_steps.hpp"

/// Update rules as one vector pass, chosen for the processor at run time. Each element's result depends on nothing but
/// its own inputs, so how a tensor is cut never changes a bit.
namespace paceline::kernels {

using UpdateStep = std::variant<SumStep, AddStep, SgdStep, AdamStep, AdaGradStep>;

struct StepFactors {
  double rate = 1;         ///< On lr, for the gradient.
  double decay = 1;        ///< On lr, for a decay that is decoupled.
  double step = 1;         ///< The number of the update, from 1.
  bool decouples = false;  ///< Adam's weight decay is AdamW's.
  bool nesterov = false;   ///< Whatever the optimizer says.
  double buffers = 1;      ///< So many buffers of momentum take turns.
  double momentum = 1;     ///< On SGD's.
};

/// The kernel's settings for an optimizer whose fields are named as in torch.optim.
template <class Optimizer>
[[nodiscard]] UpdateStep step_of(const Optimizer& rule, const StepFactors& by) {
  const double rate = rule.lr * by.rate;
  if constexpr (requires { rule.momentum; }) {
    return SgdStep{static_cast<float>(rate), static_cast<float>(rule.momentum * by.momentum), rule.weight_decay,
                   rule.nesterov || by.nesterov};
  } else if constexpr (requires { rule.lr_decay; }) {
    return AdaGradStep{static_cast<float>(rate / (1 + (by.step - 1) * rule.lr_decay)), rule.eps, rule.weight_decay};
  } else {
    const double followed = (by.step - 1) / by.buffers + (by.nesterov ? 2 : 1);
    return AdamStep{.rate = static_cast<float>(rate / (1 - std::pow(rule.beta1, followed))),
                    .first_share = static_cast<float>(1 - rule.beta1),
                    .second_share = static_cast<float>(1 - rule.beta2),
                    .root_correction = static_cast<float>(1 / std::sqrt(1 - std::pow(rule.beta2, by.step))),
                    .eps = rule.eps,
                    .weight_decay = by.decouples ? 0 : rule.weight_decay,
                    .shrink = by.decouples ? static_cast<float>(1 - rule.lr * by.decay * rule.weight_decay) : 1,
                    .nesterov = by.nesterov};
  }
}

struct Term {
  const float* values = nullptr;
  float weight = 1;
};

/// A moving sum of the weights' changes: values ← keep × values + weight × (new weights − weights).
struct Trend {
  float* values = nullptr;  ///< Null for none.
  float keep = 0;
  float weight = 1;
};

struct Operands {
  std::span<const Term> terms;  ///< g is their weighted sum, in this order. At least one.
  const float* weights = nullptr;
  float* new_weights = nullptr;   ///< May be `weights`.
  std::array<float*, 2> state{};  ///< Updated in place: m and v, m, or s.
  std::size_t count = 0;
  Trend trend{};
};

/// Returns the peak of the weights and state that it wrote, which the trend is no part of.
float update(const UpdateStep& step, const Operands& operands);

/// The largest magnitude, or NaN if there is one.
[[nodiscard]] float peak(std::span<const float> values);

/// The instruction set that the kernels use on this processor.
[[nodiscard]] std::string_view vector_target();

}  // namespace paceline::kernels
