#pragma once

#include "models/network.hpp"

namespace paceline::models {

/// Brings batches to a network. They cross to the device as they are stored, on a stream of their own, so the next can
/// be on its way while the backward pass of the last one runs.
class Feed {
 public:
  /// A network's input is `value × factor − shift`, with one of each for a channel.
  Feed(Backend& backend, Network& network, std::span<const float> factors, std::span<const float> shifts);

  /// Pinned memory for a whole batch, to be written before upload(). The values are bytes or floats.
  [[nodiscard]] std::span<std::byte> values() const { return host_values_.span(); }
  [[nodiscard]] std::span<std::uint32_t> labels() const { return host_labels_.span(); }
  /// Any `weights` scale the samples' losses in train().
  void upload(bool are_floats = false, std::span<const float> weights = {});

  /// Scores the first `samples` of the last upload.
  [[nodiscard]] Score look(std::size_t samples, Pass pass);
  /// Both passes on the last upload. `on_ready` is Network::backward's. `upload_next` is called as soon as the batch's
  /// memory is free.
  [[nodiscard]] Score train(const std::function<void(std::size_t)>& on_ready, const std::function<void()>& upload_next);

 private:
  void forward(std::size_t samples, Pass pass);

  Stream& compute_;
  Network& network_;
  std::size_t period_;
  Array<std::byte> host_values_;
  Array<std::uint32_t> host_labels_;
  Array<float> host_weights_;
  Array<float> host_terms_;  // A sample's factors, and then its shifts.
  Array<std::byte> values_;
  Array<float> weights_;
  Array<float> terms_;
  bool are_floats_ = false;
  bool is_weighted_ = false;
  std::unique_ptr<Stream> uploads_;
  std::unique_ptr<Event> uploaded_;
};

}  // namespace paceline::models
