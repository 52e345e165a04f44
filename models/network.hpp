#pragma once

#include <functional>

#include "models/backend.hpp"
#include "models/score.hpp"

namespace paceline::models {

/// An architecture, laid out on a device for one batch size. Its passes only give work to the stream.
class Network {
 public:
  /// `parameters` are in the order of parameters_of().
  Network(const Architecture& architecture, Backend& backend, std::size_t batch, std::span<const Binding> parameters);

  /// The device's memory for a batch, and for what the last forward pass made of it.
  [[nodiscard]] std::span<float> inputs() const { return inputs_.span(); }
  [[nodiscard]] std::span<std::uint32_t> labels() const { return labels_.span(); }
  [[nodiscard]] std::span<const float> logits() const { return logits_; }
  /// One after the other, in the order of statistics_of().
  [[nodiscard]] std::span<float> statistics() const { return statistics_.span(); }

  /// Scores the first `samples` of the batch. Any `weights`, in the device's memory, scale their gradients.
  void forward(std::size_t samples, Pass pass = {}, const float* weights = nullptr);
  /// After a forward pass on a whole batch. Calls `on_ready(parameter)`, last layer first, as soon as the stream has
  /// been given all work that writes the parameter's gradient or reads its weights.
  void backward(const std::function<void(std::size_t parameter)>& on_ready);
  /// Waits for the last forward pass, and not for the backward one. The batch may then be overwritten.
  [[nodiscard]] Score score();
  /// What score() has summed.
  [[nodiscard]] std::span<const kernels::SampleScore> sample_scores() const {
    return host_scores_.span().first(samples_);
  }
  /// Waits for all that the stream has been given.
  void wait();
  /// Waits for a copy of them on the host.
  [[nodiscard]] std::span<const float> read_statistics();

 private:
  struct Stage {
    std::span<const LayerSpec> layers;  // Only while it is being made.
    LayerMemory memory;
    std::size_t first_parameter = 0;
    std::size_t parameter_end = 0;
    std::unique_ptr<Layer> layer;
  };

  float* allocate(std::size_t count);
  void wait_for_results();

  Backend& backend_;
  std::size_t batch_;
  Array<float> inputs_;
  Array<std::uint32_t> labels_;
  Array<kernels::SampleScore> scores_;
  Array<kernels::SampleScore> host_scores_;
  Array<float> statistics_;
  Array<float> host_statistics_;
  std::vector<Array<float>> memory_;
  std::vector<Stage> stages_;
  std::span<const float> logits_;
  float* logits_gradient_ = nullptr;
  std::unique_ptr<Event> results_;
  std::size_t samples_ = 0;
};

}  // namespace paceline::models
