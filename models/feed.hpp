#pragma once

#include "models/network.hpp"

namespace paceline::models {

/// Brings batches to a network. They cross to the device as bytes, on a stream of their own, so the next can be on its
/// way while the backward pass of the last one runs.
class Feed {
 public:
  /// A network's input is `pixel × scale − shift`.
  Feed(Backend& backend, Network& network, float scale, float shift);

  /// Pinned memory for a whole batch, to be written before upload().
  [[nodiscard]] std::span<std::uint8_t> pixels() const { return host_pixels_.span(); }
  [[nodiscard]] std::span<std::uint32_t> labels() const { return host_labels_.span(); }
  void upload();

  /// Scores the first `samples` of the last upload.
  [[nodiscard]] Score look(std::size_t samples, Pass pass);
  /// Both passes on the last upload. `on_ready` is Network::backward's. `upload_next` is called as soon as the batch's
  /// memory is free.
  [[nodiscard]] Score train(const std::function<void(std::size_t)>& on_ready, const std::function<void()>& upload_next);

 private:
  void forward(std::size_t samples, Pass pass);

  Stream& compute_;
  Network& network_;
  Array<std::uint8_t> host_pixels_;
  Array<std::uint32_t> host_labels_;
  Array<std::uint8_t> pixels_;
  kernels::CastPixels cast_;
  std::unique_ptr<Stream> uploads_;
  std::unique_ptr<Event> uploaded_;
};

}  // namespace paceline::models
