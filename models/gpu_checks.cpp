#include "models/gpu_checks.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <set>

#include "models/network.hpp"

namespace paceline::models {
namespace {

using Kind = LayerSpec::Kind;
using Values = std::vector<float>;
using Results = std::vector<Values>;

constexpr std::size_t batch = 3;
// Sums in another order differ by this much. TF32 rounds each factor by up to 2^-11.
constexpr double exact_tolerance = 1e-4;
constexpr double tf32_tolerance = 5e-3;
// Rounding that tips a ReLU in a whole network costs up to 4e-2. These seeds leave none that near.
constexpr double network_tolerance = 1e-3;

// One run of a check, on one back end. Every run draws the same numbers.
struct Trial : Stock {
  explicit Trial(Backend& where) : Stock(where), backend(where) {}

  Values draw(std::size_t count, float least = -1) {
    Values values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(least, 1)(random);
    return values;
  }
  std::span<float> drawn(std::size_t count, float least = -1) { return put(draw(count, least)); }
  // For a result, which must be overwritten and not added to.
  std::span<float> blank(std::size_t count) { return put(Values(count, NAN)); }
  void keep(std::initializer_list<std::span<const float>> arrays) {
    for (const auto array : arrays) results.push_back(get(array));
  }

  Backend& backend;
  std::mt19937 random{1};
  Results results;
};

Check compare(std::string name, Backend& backend, double tolerance, const std::function<void(Trial&)>& run) {
  const auto cpu = cpu_backend(1);
  Trial wanted(*cpu);
  Trial got(backend);
  run(wanted);
  Check check{std::move(name), 0, tolerance};
  try {
    run(got);
  } catch (const Error& error) {
    check.failure = error.what();
    return check;
  }
  for (std::size_t i = 0; i < wanted.results.size() && !std::isnan(check.error); ++i) {
    const double error = relative_error(got.results[i], wanted.results[i]);
    if (!(error <= check.error)) check.error = error;
  }
  return check;
}

// More than one block of threads, and no whole number of them.
constexpr std::size_t rows = 37;
constexpr std::size_t columns = 29;
constexpr std::size_t count = rows * columns;

void run_moves(Trial& trial) {
  std::vector<std::uint8_t> pixels(count);
  for (auto& pixel : pixels) pixel = static_cast<std::uint8_t>(trial.random());
  const auto cast = trial.blank(count);
  const auto turned = trial.blank(count);
  const auto filled = trial.blank(count);
  Stream& stream = trial.backend.stream();
  const auto scaled = trial.blank(count);
  const float* factors = trial.drawn(columns).data();
  const float* shifts = trial.drawn(columns).data();
  stream.run(count, kernels::Normalise<std::uint8_t>{trial.put(pixels).data(), cast.data(), factors, shifts, columns});
  stream.run(count, kernels::Normalise<float>{cast.data(), scaled.data(), factors, shifts, columns});
  stream.run(count, kernels::Transpose{cast.data(), turned.data(), rows, columns});
  stream.run(count, kernels::Fill{filled.data(), 0.5F});
  stream.run(count, kernels::AddBias{trial.drawn(columns).data(), filled.data(), columns});
  trial.keep({cast, scaled, turned, filled});
}

void run_loss(Trial& trial) {
  std::vector<std::uint32_t> labels(rows);
  for (auto& label : labels) label = static_cast<std::uint32_t>(trial.random() % 2);
  const auto slopes = trial.blank(count);
  const auto scores = trial.blank(rows * sizeof(kernels::SampleScore) / sizeof(float));
  const float* logits = trial.drawn(count).data();
  const float* weights = trial.drawn(rows, 0).data();
  trial.backend.stream().run(rows, kernels::CrossEntropy{logits, trial.put(labels).data(), slopes.data(),
                                                         reinterpret_cast<kernels::SampleScore*>(scores.data()),
                                                         columns, 1.0F / rows, weights});
  trial.keep({slopes, scores});
}

// The codes are checked by what they widen to, and the places by what is left.
void run_codecs(Trial& trial) {
  using kernels::Half;
  constexpr std::int32_t exponent = 105;
  constexpr std::size_t wanted = 3;
  const auto values = trial.drawn(count);
  const auto sums = trial.drawn(count);
  const auto taken = trial.blank(rows * wanted);
  const auto codes = trial.put(std::vector<std::int16_t>(count));
  Stream& stream = trial.backend.stream();
  stream.run(rows, kernels::Sift{values.data(), taken.data(), reinterpret_cast<std::uint16_t*>(codes.data()), columns,
                                 wanted});
  stream.run(count, kernels::Narrow<Half::bf16>{values.data(), codes.data()});
  stream.run(count, kernels::Widen<Half::bf16>{codes.data(), sums.data(), 0, true});
  stream.run(count, kernels::Narrow<Half::fp16>{values.data(), codes.data(), exponent});
  stream.run(count, kernels::Widen<Half::fp16>{codes.data(), sums.data(), exponent, true});
  trial.keep({values, sums, taken});
}

template <int Bits>
void run_integer_codec(Trial& trial) {
  const auto values = trial.drawn(count);
  const auto sums = trial.drawn(count);
  const auto groups = (count + kernels::scale_group - 1) / kernels::scale_group;
  auto* scales = reinterpret_cast<std::uint16_t*>(trial.blank(groups).data());
  auto* codes = reinterpret_cast<std::uint8_t*>(trial.blank(groups * kernels::scale_group).data());
  trial.backend.stream().run(groups, kernels::Quantise<Bits>{values.data(), scales, codes, count});
  trial.backend.stream().run(count, kernels::Dequantise<Bits>{scales, codes, sums.data(), true});
  trial.keep({values, sums});
}

template <class Step>
std::function<void(Trial&)> run_update(Step step) {
  return [step](Trial& trial) {
    const auto gradient = trial.drawn(count);
    const auto weights = trial.drawn(count);
    const auto first = trial.drawn(count, 0);
    const auto second = trial.drawn(count, 0);
    trial.backend.stream().run(
        count, kernels::Update<Step>{step, gradient.data(), weights.data(), first.data(), second.data()});
    trial.keep({weights, first, second});
  };
}

void run_layer(Trial& trial, const LayerSpec& spec) {
  Values image = trial.draw(batch * spec.input.count());
  // A picture's background ties, and only the first of the largest is to get the gradient.
  if (spec.kind == Kind::max_pool) std::fill_n(image.begin(), image.size() / 2, 0.5F);
  const auto input = trial.put(image);
  const auto output = trial.blank(batch * spec.output.count());
  const auto input_slopes = trial.blank(input.size());
  const auto slopes = trial.drawn(output.size());
  const auto weight = trial.drawn(spec.weight_count());
  const auto weight_slopes = trial.blank(weight.size());
  const auto bias = trial.drawn(spec.bias_count());
  const auto bias_slopes = trial.blank(bias.size());
  const auto mean = trial.drawn(spec.output.channels);
  const auto variance = trial.drawn(spec.output.channels, 0.5F);
  LayerMemory memory{input.data(), output.data(), input_slopes.data(), slopes.data()};
  memory.weight = {weight.data(), weight_slopes.data()};
  if (!bias.empty()) memory.bias = {bias.data(), bias_slopes.data()};
  memory.mean = mean.data();
  memory.variance = variance.data();
  if (spec.shortcut) {
    memory.addend = trial.drawn(input.size()).data();
    memory.second_output_gradient = trial.drawn(output.size()).data();
  }
  const auto layer = trial.backend.make_layer({&spec, 1}, batch, memory);
  layer->forward({.share = 0.25F});
  layer->forward({});
  layer->backward();
  trial.keep({output, input_slopes, weight_slopes, bias_slopes, mean, variance});
  layer->forward({.evaluates = true});
  trial.keep({output});
}

std::string name_of(const LayerSpec& spec) {
  constexpr std::array kinds{"dense", "convolution", "max pool", "average pool", "batch norm", "relu", "flatten"};
  const auto text = [](const Shape& shape) {
    return fmt::format("{}x{}x{}", shape.channels, shape.height, shape.width);
  };
  return fmt::format("{}{}{} {} to {}", kinds.at(static_cast<std::size_t>(spec.kind)),
                     spec.kind == Kind::convolution ? fmt::format(" {0}x{0}", spec.window) : "",
                     spec.shortcut ? " of a sum" : "", text(spec.input), text(spec.output));
}

void run_network(Trial& trial, std::string_view model) {
  const Shape shape{3, 12, 9};
  const auto architecture = reference_network(model, shape, 7);
  std::vector<Binding> bindings;
  std::vector<std::span<const float>> gradients;
  for (const auto& values : initial_weights(parameters_of(architecture), 1)) {
    const auto gradient = trial.blank(values.size());
    bindings.push_back({trial.put(values).data(), gradient.data()});
    gradients.emplace_back(gradient);
  }
  Network network(architecture, trial.backend, batch, bindings);
  trial.write(network.inputs(), trial.draw(batch * shape.count()));
  trial.write(network.labels(), {1, 6, 0});
  network.forward(batch, {.share = 1});
  network.backward([](std::size_t /*parameter*/) {});
  for (const auto gradient : gradients) trial.keep({gradient});
  network.forward(batch, {.evaluates = true});
  trial.keep({network.logits()});
  trial.results.push_back({static_cast<float>(network.score().loss)});
}

}  // namespace

double relative_error(std::span<const float> got, std::span<const float> wanted) {
  check(got.size() == wanted.size(), "what is compared has one size");
  double difference = 0;
  double length = 0;
  for (std::size_t at = 0; at < got.size(); ++at) {
    difference += std::pow(double{got[at]} - wanted[at], 2);
    length += std::pow(double{wanted[at]}, 2);
  }
  return difference == 0 ? 0 : std::sqrt(difference / length);
}

// ReLU's two are checked as a layer.
std::vector<Check> check_kernels(Backend& backend) {
  constexpr double tolerance = 1e-6;
  return {compare("cast, transpose, fill and bias", backend, tolerance, run_moves),
          compare("cross-entropy", backend, tolerance, run_loss),
          compare("the codecs", backend, 0, run_codecs),
          compare("int8", backend, 0, run_integer_codec<8>),
          compare("int4", backend, 0, run_integer_codec<4>),
          compare("SGD", backend, tolerance, run_update(kernels::SgdStep{0.1F, 0.9F, 0.01F, true})),
          compare("Adam", backend, tolerance, run_update(kernels::AdamStep{0.1F, 0.1F, 0.01F, 2, 1e-3F, 0.01F, 0.99F})),
          compare("AdaGrad", backend, tolerance, run_update(kernels::AdaGradStep{0.1F, 1e-3F, 0.01F}))};
}

std::vector<Check> check_layers(Backend& backend, Precision precision) {
  Architecture layers{{Kind::dense, {37}, {19}, "fc"},
                      {Kind::convolution, {3, 7, 5}, {5, 7, 5}, "conv"},
                      {.kind = Kind::convolution, .input = {3, 7, 5}, .output = {5, 4, 3}, .name = "conv", .stride = 2},
                      {Kind::max_pool, {3, 7, 5}, {3, 3, 2}},
                      {Kind::average_pool, {3, 7, 5}, {3}},
                      {Kind::batch_norm, {3, 7, 5}, {3, 7, 5}, "bn"}};
  for (const auto model : model_names()) {
    std::ranges::copy(reference_network(model, {1, 28, 28}, 10), std::back_inserter(layers));
  }
  std::vector<Check> checks;
  std::set<std::string> seen;
  for (const LayerSpec& spec : layers) {
    if (!seen.insert(name_of(spec)).second) continue;
    const bool rounds = precision == Precision::tf32 && (spec.kind == Kind::dense || spec.kind == Kind::convolution);
    checks.push_back(compare(name_of(spec), backend, rounds ? tf32_tolerance : exact_tolerance,
                             [&](Trial& trial) { run_layer(trial, spec); }));
  }
  return checks;
}

std::vector<Check> check_networks(Backend& backend) {
  std::vector<Check> checks;
  for (const auto model : model_names()) {
    checks.push_back(
        compare(std::string(model), backend, network_tolerance, [&](Trial& trial) { run_network(trial, model); }));
  }
  return checks;
}

}  // namespace paceline::models
