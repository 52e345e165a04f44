// passes MODEL BATCH: both passes of a model on Fashion-MNIST's shapes, for a comparison with PyTorch.
// It reads the parameters, the statistics, the inputs and the labels from standard input, as they lie in memory. It
// writes the logits of an evaluation, and then the gradients of a training pass.

#include <cstdio>

#include "models/network.hpp"

namespace {

using namespace paceline;

template <class Value>
void read(std::span<Value> values) {
  check(std::fread(values.data(), sizeof(Value), values.size(), stdin) == values.size(), "the input is whole");
}

void write(std::span<const float> values) { std::fwrite(values.data(), sizeof(float), values.size(), stdout); }

}  // namespace

int main(int count, char** words) {
  check(count == 3, "there are two arguments");
  const auto batch = std::stoul(words[2]);
  const auto architecture = models::reference_network(words[1], {1, 28, 28}, 10);
  auto weights = models::initial_weights(models::parameters_of(architecture), 0);
  auto gradients = weights;
  std::vector<models::Binding> bindings(weights.size());
  for (std::size_t i = 0; i < weights.size(); ++i) {
    read(std::span(weights[i]));
    bindings[i] = {weights[i].data(), gradients[i].data()};
  }
  const auto backend = models::cpu_backend(1);
  models::Network network(architecture, *backend, batch, bindings);
  read(network.statistics());
  read(network.inputs());
  read(network.labels());
  network.forward(batch, {.evaluates = true});
  write(network.logits());
  network.forward(batch);
  network.backward([](std::size_t /*parameter*/) {});
  for (const auto& gradient : gradients) write(gradient);
}
