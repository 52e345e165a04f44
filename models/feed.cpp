#include "models/feed.hpp"

#include <algorithm>

namespace paceline::models {

Feed::Feed(Backend& backend, Network& network, std::span<const float> factors, std::span<const float> shifts)
    : compute_(backend.stream()),
      network_(network),
      period_(network.inputs().size() / network.labels().size()),
      host_values_(backend.device().allocate<std::byte>(network.inputs().size_bytes(), Device::Side::host)),
      host_labels_(backend.device().allocate<std::uint32_t>(network.labels().size(), Device::Side::host)),
      host_weights_(backend.device().allocate<float>(host_labels_.count, Device::Side::host)),
      host_terms_(backend.device().allocate<float>(2 * period_, Device::Side::host)),
      values_(backend.device().allocate<std::byte>(host_values_.count)),
      weights_(backend.device().allocate<float>(host_weights_.count)),
      terms_(backend.device().allocate<float>(host_terms_.count)),
      uploads_(backend.device().make_stream()),
      uploaded_(backend.device().make_event()) {
  for (std::size_t at = 0; at < period_; ++at) {
    host_terms_.span()[at] = factors[at % factors.size()];
    host_terms_.span()[period_ + at] = shifts[at % shifts.size()];
  }
  copy(*uploads_, terms_.span(), host_terms_.span());  // The first batch's event covers this too.
}

void Feed::upload(bool are_floats, std::span<const float> weights) {
  are_floats_ = are_floats;
  is_weighted_ = !weights.empty();
  const auto bytes = are_floats ? values_.count : network_.inputs().size();
  copy(*uploads_, values_.span().first(bytes), host_values_.span().first(bytes));
  copy(*uploads_, network_.labels(), host_labels_.span());
  std::ranges::copy(weights, host_weights_.data());
  if (is_weighted_) copy(*uploads_, weights_.span(), host_weights_.span());
  uploads_->record(*uploaded_);
}

void Feed::forward(std::size_t samples, Pass pass) {
  compute_.follow(*uploaded_, "the upload of a batch");
  const auto normalise = [this]<class Value>(const Value* values) {
    const auto inputs = network_.inputs();
    compute_.run(inputs.size(),
                 kernels::Normalise<Value>{values, inputs.data(), terms_.data(), terms_.data() + period_, period_});
  };
  if (are_floats_) {
    normalise(reinterpret_cast<const float*>(values_.data()));
  } else {
    normalise(reinterpret_cast<const std::uint8_t*>(values_.data()));
  }
  network_.forward(samples, pass, is_weighted_ ? weights_.data() : nullptr);
}

Score Feed::look(std::size_t samples, Pass pass) {
  forward(samples, pass);
  return network_.score();
}

Score Feed::train(const std::function<void(std::size_t)>& on_ready, const std::function<void()>& upload_next) {
  forward(host_labels_.count, {});
  network_.backward(on_ready);
  Score score = network_.score();
  for (std::size_t sample = 0; is_weighted_ && sample < score.samples; ++sample) {
    score.loss += (host_weights_.span()[sample] - 1) * network_.sample_scores()[sample].loss;
  }
  upload_next();
  network_.wait();  // So that the backward pass does not count as waiting for other workers.
  return score;
}

}  // namespace paceline::models
