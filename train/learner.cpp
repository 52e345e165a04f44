#include "train/learner.hpp"

#include <numeric>
#include <utility>

namespace paceline::train {
namespace {

models::Architecture architecture_for(const Job& job, const data::Dataset& dataset) {
  return blaming("model.name", [&] {
    return models::reference_network(job.model.name, {dataset.channels, dataset.height, dataset.width},
                                     dataset.classes);
  });
}

}  // namespace

Learner::Learner(const Job& job)
    : sharding_(job.data.sharding),
      seed_(static_cast<std::uint64_t>(job.train.seed)),
      batch_size_(static_cast<std::size_t>(job.train.batch)),
      backend_(blaming("model.device",
                       [&] { return models::open_backend(job.model.device, static_cast<int>(job.model.threads)); })),
      dataset_(blaming("data.path", [&] { return data::load_dataset(job.data.path); })),
      architecture_(architecture_for(job, dataset_)),
      parameters_(models::parameters_of(architecture_)) {
  blaming("cluster.workers", [&] {
    return data::deal(dataset_.train.labels, sharding_, static_cast<std::size_t>(job.cluster.workers), seed_);
  });
}

void Learner::take_share(Share share, std::uint64_t samples) {
  if (std::exchange(share_, share) == share) return;
  // So many may join that some must have the same part.
  auto parts = data::deal(dataset_.train.labels, sharding_, std::min(share.parts, dataset_.train.size()), seed_);
  sampler_ = std::make_unique<data::Sampler>(std::move(parts[share.place % parts.size()]), seed_,
                                             static_cast<std::uint32_t>(share.place), samples / share.parts);
}

void Learner::bind(std::span<const models::Binding> bindings) {
  network_ = std::make_unique<models::Network>(architecture_, *backend_, batch_size_, bindings);
}

models::Score Learner::learn(const std::function<void(std::size_t)>& on_ready) {
  batch_.fill(dataset_, dataset_.train, sampler_->next(batch_size_));
  const auto score = network_->forward(batch_.inputs, batch_.labels);
  network_->backward(on_ready);
  return score;
}

models::Score Learner::test(Share share) {
  models::Score score;
  data::Part chosen;
  for (auto first = share.place * batch_size_; first < dataset_.test.size(); first += share.parts * batch_size_) {
    chosen.resize(std::min(batch_size_, dataset_.test.size() - first));
    std::iota(chosen.begin(), chosen.end(), static_cast<std::uint32_t>(first));
    batch_.fill(dataset_, dataset_.test, chosen);
    score += network_->forward(batch_.inputs, batch_.labels);
  }
  return score;
}

}  // namespace paceline::train
