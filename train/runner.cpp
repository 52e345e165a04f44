#include "train/runner.hpp"

#include <algorithm>

namespace paceline::train {

Runner::Runner(const models::Architecture& architecture, const data::Normalisation& normalisation,
               models::Backend& backend, std::size_t batch, std::span<const models::Binding> bindings)
    : network(architecture, backend, batch, bindings),
      feed(backend, network, normalisation.factors(), normalisation.shifts()) {}

void Runner::upload_with_labels(const data::Samples& from, const data::Draw& draw) {
  std::ranges::transform(draw.samples, feed.labels().begin(),
                         [&](auto sample) { return from.labels.empty() ? 0 : from.labels[sample]; });
  feed.upload(from.values.are_floats, draw.weights);
}

void Runner::upload(const data::Samples& from, const data::Batch& batch) {
  std::ranges::copy(batch.values, feed.values().begin());
  upload_with_labels(from, batch.draw);
}

models::Score Runner::look_at(const data::Samples& from, const data::Draw& draw, models::Pass pass) {
  from.fetch(draw.samples);
  data::gather(from, draw, {}, feed.values());
  upload_with_labels(from, draw);
  return feed.look(draw.samples.size(), pass);
}

}  // namespace paceline::train
