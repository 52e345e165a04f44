#include "models/local_optimizer.hpp"

namespace paceline::models {

LocalOptimizer::LocalOptimizer(Backend& backend, std::span<const Parameter> parameters, std::span<const Binding> shared,
                               float initial_state)
    : stream_(backend.stream()) {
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
void LocalOptimizer::write_change(std::size_t parameter) {
  const Tensor& tensor = tensors_[parameter];
  const std::span change(tensor.shared.gradient, tensor.weights.count);
  copy(stream_, change, std::span(tensor.shared.weights, change.size()));
  stream_.run(change.size(), kernels::Update<kernels::SgdStep>{{.rate = 1}, tensor.weights.data(), change.data()});
}

}  // namespace paceline::models
