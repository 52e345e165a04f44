#pragma once

#include <paceline/error.hpp>

#include "data/batches.hpp"
#include "models/network.hpp"
#include "train/job/job.hpp"
#include "train/progress.hpp"

namespace paceline::train {

/// One worker's data and model: all that it computes, and nothing that it sends. One thread makes it and does its
/// work; the constant members may be read from any.
class Learner {
 public:
  /// Throws Error, naming the setting, if the data, the model or the device cannot be had.
  explicit Learner(const Job& job);

  /// Says where the parameters lie. Call it before the rest.
  void bind(std::span<const models::Binding> bindings);
  /// If its share has changed, deals the data again, and goes on from where it would be had it drawn its share of the
  /// job's `samples`. Under BSP that is just where it was.
  void take_share(Share share, std::uint64_t samples);
  /// Writes the gradient for the next batch.
  [[nodiscard]] models::Score learn(const std::function<void(std::size_t parameter)>& on_ready);
  /// Scores a share of the test set.
  [[nodiscard]] models::Score test(Share share);

  [[nodiscard]] const data::Dataset& dataset() const { return dataset_; }
  [[nodiscard]] const std::vector<models::Parameter>& parameters() const { return parameters_; }
  [[nodiscard]] std::string_view device() const { return backend_->device().name(); }

 private:
  std::string sharding_;
  std::uint64_t seed_;
  std::size_t batch_size_;
  std::unique_ptr<models::Backend> backend_;
  data::Dataset dataset_;
  models::Architecture architecture_;
  std::vector<models::Parameter> parameters_;
  Share share_;
  std::unique_ptr<data::Sampler> sampler_;
  data::Batch batch_;
  std::unique_ptr<models::Network> network_;
};

/// Calls `action`, and puts the setting's name before any Error.
template <class Action>
auto blaming(std::string_view setting, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error(std::string(setting) + ": " + error.what(), error.kind());
  }
}

}  // namespace paceline::train
