#include "models/local_optimizer.hpp"

#include <algorithm>

namespace paceline::models {

LocalOptimizer::LocalOptimizer(Backend& backend, std::span<const Parameter> parameters, std::span<const Binding> shared,
                               float initial_state)
    : device_(backend.device()), stream_(backend.stream()), initial_state_(initial_state) {
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const auto array = [&] { return backend.device().allocate<float>(parameters[i].count()); };
    const Tensor& tensor = tensors_.emplace_back(Tensor{shared[i], array(), array(), array(), array()});
    stream_.run(tensor.first.count, kernels::Fill{tensor.first.data(), initial_state});
    own_.push_back({tensor.weights.data(), tensor.gradient.data()});
  }
}

void LocalOptimizer::begin() {
  for (const Tensor& tensor : tensors_) {
    copy(stream_, tensor.weights.span(), std::span(tensor.shared.weights, tensor.weights.count));
  }
}

void LocalOptimizer::update(std::size_t parameter, const kernels::UpdateStep& step) {
  const Tensor& tensor = tensors_[parameter];
  const auto run = [&]<class Step>(const Step& settings) {
    if constexpr (requires { settings.rate; }) {
      stream_.run(tensor.weights.count, kernels::Update<Step>{settings, tensor.gradient.data(), tensor.weights.data(),
                                                              tensor.first.data(), tensor.second.data()});
    }
  };
  std::visit(run, step);
}

// A step of plain SGD at a rate of 1 is a subtraction.
void LocalOptimizer::subtract(std::span<float> from, const float* values) {
  stream_.run(from.size(), kernels::Update<kernels::SgdStep>{{.rate = 1}, values, from.data()});
}

void LocalOptimizer::write_change(std::size_t parameter) {
  const Tensor& tensor = tensors_[parameter];
  const std::span change(tensor.shared.gradient, tensor.weights.count);
  copy(stream_, change, std::span(tensor.shared.weights, change.size()));
  subtract(change, tensor.weights.data());
}

void LocalOptimizer::send_change(std::size_t parameter) {
  Tensor& tensor = tensors_[parameter];
  if (tensor.sent.count == 0) tensor.sent = device_.allocate<float>(tensor.weights.count);
  copy(stream_, tensor.sent.span(), tensor.weights.span());
  write_change(parameter);
}

void LocalOptimizer::merge(std::size_t parameter) {
  const Tensor& tensor = tensors_[parameter];
  subtract(tensor.sent.span(), tensor.weights.data());
  copy(stream_, tensor.weights.span(), std::span(tensor.shared.weights, tensor.weights.count));
  subtract(tensor.weights.span(), tensor.sent.data());
}

std::vector<float> LocalOptimizer::download(std::span<const float> array, std::span<float> pinned) {
  copy(stream_, pinned, array);
  stream_.wait("the download of a local optimizer");
  return {pinned.begin(), pinned.end()};
}

void LocalOptimizer::upload(std::span<float> array, std::span<const float> values, std::span<float> pinned) {
  if (values.size() != array.size()) return;
  std::ranges::copy(values, pinned.data());
  copy(stream_, array, pinned);
  stream_.wait("the upload of a local optimizer");
}

LocalOptimizer::State LocalOptimizer::read(std::size_t parameter, bool with_weights) {
  const Tensor& tensor = tensors_[parameter];
  const auto pinned = device_.allocate<float>(tensor.weights.count, Device::Side::host);
  const auto unless_all = [&](const Array<float>& array, float initial) {
    auto values = download(array.span(), pinned.span());
    return std::ranges::count(values, initial) == std::ssize(values) ? std::vector<float>() : values;
  };
  State state{.first = unless_all(tensor.first, initial_state_), .second = unless_all(tensor.second, 0)};
  if (!with_weights) return state;
  state.start = download({tensor.shared.weights, pinned.count}, pinned.span());
  state.weights = download(tensor.weights.span(), pinned.span());
  return state;
}

void LocalOptimizer::restore(std::size_t parameter, State state) {
  const Tensor& tensor = tensors_[parameter];
  const auto pinned = device_.allocate<float>(tensor.weights.count, Device::Side::host);
  const auto shared = download({tensor.shared.weights, pinned.count}, pinned.span());
  if (state.weights.size() != shared.size() || state.start.size() != shared.size())
    state.start = state.weights = shared;
  for (std::size_t at = 0; at < shared.size(); ++at) state.weights[at] += shared[at] - state.start[at];
  upload(tensor.weights.span(), state.weights, pinned.span());
  upload(tensor.first.span(), state.first, pinned.span());
  upload(tensor.second.span(), state.second, pinned.span());
}

}  // namespace paceline::models
