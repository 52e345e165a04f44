#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "kernels/codec_elements.hpp"
#include "kernels/update_steps.hpp"

/// Our own kernels. Each is the work for one index, which the host does in a loop and a GPU in a thread each, so both
/// have one source. nvcc reads this file, so it is C++17.
namespace paceline::kernels {

/// The cast of a batch's values to a network's inputs. Each of a sample's `period` values has a factor and a shift.
template <class Value>
struct Normalise {
  const Value* values = nullptr;
  float* inputs = nullptr;
  const float* factors = nullptr;
  const float* shifts = nullptr;
  std::size_t period = 1;

  PACELINE_ANYWHERE void operator()(std::size_t at) const { (*this)(at, at % period); }
  PACELINE_ANYWHERE void operator()(std::size_t at, std::size_t within) const {
    inputs[at] = static_cast<float>(values[at]) * factors[within] - shifts[within];
  }
};

struct Fill {
  float* values = nullptr;
  float value = 0;

  PACELINE_ANYWHERE void operator()(std::size_t at) const { values[at] = value; }
};

/// Of `input`, plus `addend` unless that is null. NaN passes through, so that the loss shows it.
struct Relu {
  const float* input = nullptr;
  const float* addend = nullptr;
  float* output = nullptr;

  PACELINE_ANYWHERE void operator()(std::size_t at) const {
    const float value = addend != nullptr ? input[at] + addend[at] : input[at];
    output[at] = value < 0 ? 0 : value;
  }
};

/// `more_slopes` are those of the output's second reader, or null.
struct ReluSlopes {
  const float* output = nullptr;
  const float* slopes = nullptr;
  const float* more_slopes = nullptr;
  float* input_slopes = nullptr;

  PACELINE_ANYWHERE void operator()(std::size_t at) const {
    const float slope = more_slopes != nullptr ? slopes[at] + more_slopes[at] : slopes[at];
    input_slopes[at] = output[at] > 0 ? slope : 0;
  }
};

/// Channels vary fastest.
struct AddBias {
  const float* bias = nullptr;
  float* values = nullptr;
  std::size_t channels = 1;

  PACELINE_ANYWHERE void operator()(std::size_t at) const { values[at] += bias[at % channels]; }
};

/// to[i][column][row] = from[i][row][column]
struct Transpose {
  const float* from = nullptr;
  float* to = nullptr;
  std::size_t rows = 1;
  std::size_t columns = 1;

  PACELINE_ANYWHERE void operator()(std::size_t at) const {
    const std::size_t within = at % (rows * columns);
    to[at] = from[at - within + within % rows * columns + within / rows];
  }
};

struct SampleScore {
  float loss = 0;
  std::uint32_t correct = 0;
};

/// Softmax cross-entropy, with an index for each sample. The slopes are those of `share` times the loss, times the
/// sample's weight if there are any.
struct CrossEntropy {
  const float* logits = nullptr;
  const std::uint32_t* labels = nullptr;
  float* slopes = nullptr;
  SampleScore* scores = nullptr;
  std::size_t classes = 1;
  float share = 1;
  const float* weights = nullptr;

  PACELINE_ANYWHERE void operator()(std::size_t sample) const {
    const float factor = weights != nullptr ? share * weights[sample] : share;
    const float* values = logits + sample * classes;
    float* row = slopes + sample * classes;
    const std::uint32_t label = labels[sample];
    std::size_t best = 0;
    for (std::size_t i = 1; i < classes; ++i) best = values[best] < values[i] ? i : best;
    float sum = 0;
    for (std::size_t i = 0; i < classes; ++i) sum += row[i] = ::expf(values[i] - values[best]);
    for (std::size_t i = 0; i < classes; ++i) row[i] *= factor / sum;
    row[label] -= factor;
    scores[sample] = {::logf(sum) + (values[best] - values[label]), best == label ? 1U : 0U};
  }
};

namespace scalar {

/// A place for rules_inl.hpp that is one float wide.
struct Place {
  std::size_t at = 0;

  [[nodiscard]] PACELINE_ANYWHERE float load(const float* from) const { return from[at]; }
  PACELINE_ANYWHERE void store(float value, float* to) const { to[at] = value; }
  PACELINE_ANYWHERE static float all(float value) { return value; }
  PACELINE_ANYWHERE static float add(float a, float b) { return a + b; }
  PACELINE_ANYWHERE static float sub(float a, float b) { return a - b; }
  PACELINE_ANYWHERE static float mul(float a, float b) { return a * b; }
  PACELINE_ANYWHERE static float div(float a, float b) { return a / b; }
  PACELINE_ANYWHERE static float root(float a) { return ::sqrtf(a); }
  PACELINE_ANYWHERE static float mul_add(float a, float b, float c) { return ::fmaf(a, b, c); }
  PACELINE_ANYWHERE static float mul_sub(float a, float b, float c) { return ::fmaf(a, b, -c); }
};

#define PACELINE_RULE PACELINE_ANYWHERE inline
#include "kernels/rules_inl.hpp"
#undef PACELINE_RULE

}  // namespace scalar

/// One step of an optimizer, in place. `first` and `second` are its state, as in Operands::state.
template <class Step>
struct Update {
  Step step;
  const float* gradient = nullptr;
  float* weights = nullptr;
  float* first = nullptr;
  float* second = nullptr;

  PACELINE_ANYWHERE void operator()(std::size_t at) const {
    weights[at] = scalar::apply(step, scalar::Place{at}, weights[at], gradient[at], first, second);
  }
};

using Kernel =
    std::variant<Normalise<std::uint8_t>, Normalise<float>, Fill, Relu, ReluSlopes, AddBias, Transpose, CrossEntropy,
                 Update<SgdStep>, Update<AdamStep>, Update<AdaGradStep>, Narrow<Half::bf16>, Narrow<Half::fp16>,
                 Widen<Half::bf16>, Widen<Half::fp16>, Sift, Quantise<8>, Quantise<4>, Dequantise<8>, Dequantise<4>>;

void run_on_host(std::size_t count, const Kernel& kernel);

}  // namespace paceline::kernels
