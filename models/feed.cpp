#include "models/feed.hpp"

namespace paceline::models {

Feed::Feed(Backend& backend, Network& network, float scale, float shift)
    : compute_(backend.stream()),
      network_(network),
      host_pixels_(backend.device().allocate<std::uint8_t>(network.inputs().size(), Device::Side::host)),
      host_labels_(backend.device().allocate<std::uint32_t>(network.labels().size(), Device::Side::host)),
      pixels_(backend.device().allocate<std::uint8_t>(host_pixels_.count)),
      cast_{pixels_.data(), network.inputs().data(), scale, shift},
      uploads_(backend.device().make_stream()),
      uploaded_(backend.device().make_event()) {}

void Feed::upload() {
  copy(*uploads_, pixels_.span(), host_pixels_.span());
  copy(*uploads_, network_.labels(), host_labels_.span());
  uploads_->record(*uploaded_);
}

void Feed::forward(std::size_t samples, Pass pass) {
  compute_.follow(*uploaded_, "the upload of a batch");
  compute_.run(pixels_.count, cast_);
  network_.forward(samples, pass);
}

Score Feed::look(std::size_t samples, Pass pass) {
  forward(samples, pass);
  return network_.score();
}

Score Feed::train(const std::function<void(std::size_t)>& on_ready, const std::function<void()>& upload_next) {
  forward(host_labels_.count, {});
  network_.backward(on_ready);
  const Score score = network_.score();
  upload_next();
  network_.wait();  // So that the backward pass does not count as waiting for other workers.
  return score;
}

}  // namespace paceline::models
