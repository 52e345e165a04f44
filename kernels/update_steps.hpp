#pragma once

/// The settings of one update, for each rule. nvcc reads this file, so it is C++17.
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
/// With `nesterov`, m follows g once more for that step.
struct AdamStep {
  float rate = 0;
  float first_share = 0;   ///< 1 - beta1
  float second_share = 0;  ///< 1 - beta2
  float root_correction = 1;
  float eps = 0;
  float weight_decay = 0;
  float shrink = 1;
  bool nesterov = false;
};

/// g += weight_decay w; s += g²; w -= rate g / (√s + eps).
struct AdaGradStep {
  float rate = 0;
  float eps = 0;
  float weight_decay = 0;
};

}  // namespace paceline::kernels
