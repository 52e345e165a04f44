#pragma once

#include "data/batches.hpp"
#include "models/feed.hpp"

namespace paceline::train {

/// A network that takes samples as they are stored.
struct Runner {
  Runner(const models::Architecture& architecture, const data::Normalisation& normalisation, models::Backend& backend,
         std::size_t batch, std::span<const models::Binding> bindings);

  /// For Feed::train().
  void upload(const data::Samples& from, const data::Batch& batch);
  /// A forward pass. Samples with no labels are scored as of class 0.
  models::Score look_at(const data::Samples& from, const data::Draw& draw, models::Pass pass);

  models::Network network;
  models::Feed feed;

 private:
  void upload_with_labels(const data::Samples& from, const data::Draw& draw);
};

}  // namespace paceline::train
