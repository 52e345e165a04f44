#include "train/learner.hpp"

#include <numeric>
#include <utility>

#include "base/errors.hpp"

namespace paceline::train {
namespace {

// So that the error of a mean is about 2% of the deviation between samples.
constexpr std::size_t statistics_samples = 2048;

models::Wish wish_of(const Job& job, std::uint32_t rank) {
  return {job.model.device, static_cast<int>(job.model.threads),
          job.model.precision == "fp32" ? models::Precision::fp32 : models::Precision::tf32, rank};
}

}  // namespace

Lesson::Lesson(const Job& job)
    : dataset(blaming("data.path", [&] { return data::load_dataset(job.data.path, job.data.validation.value_or(0)); })),
      architecture(blaming("model.name",
                           [&] {
                             return models::reference_network(
                                 job.model.name, {dataset.channels, dataset.height, dataset.width}, dataset.classes);
                           })),
      parameters(models::parameters_of(architecture)) {
  blaming("cluster.workers",
          [&] { data::require_enough(dataset.train.size(), static_cast<std::size_t>(job.cluster.workers)); });
  if (static_cast<std::size_t>(job.data.crop) >= std::min(dataset.height, dataset.width)) {
    throw input_error("data.crop is {}, which would move images of {}x{} out of sight", job.data.crop, dataset.height,
                      dataset.width);
  }
}

Learner::Learner(const Job& job, std::uint32_t rank)
    : sharding_(job.data.sharding),
      seed_(static_cast<std::uint64_t>(job.train.seed)),
      batch_size_(static_cast<std::size_t>(job.train.batch)),
      own_batch_size_(batch_of(job, rank)),
      rule_(rule_of(job)),
      augmentation_{static_cast<std::size_t>(job.data.crop), job.data.flip},
      seat_(blaming("model.device", [&] { return models::take_seat(wish_of(job, rank)); })),
      lesson_(job) {}

std::optional<Gpu> Learner::gpu() const {
  if (!seat_.gpu) return std::nullopt;
  return Gpu{*seat_.gpu, seat_.backend->stream().handle()};
}

void Learner::take_share(Share share, std::uint64_t drawn) {
  if (std::exchange(share_, share) == share) return;
  const data::Samples& all = lesson_.dataset.train;
  // So many may join that some must have the same part.
  auto parts = data::deal(all.labels, sharding_, std::min(share.parts, all.size()), seed_);
  sampler_ = std::make_unique<data::Sampler>(std::move(parts[share.place % parts.size()]), seed_,
                                             static_cast<std::uint32_t>(share.place), drawn);
  upload_next();
}

Learner::Runner::Runner(const Lesson& lesson, models::Backend& backend, std::size_t batch,
                        std::span<const models::Binding> bindings)
    : dataset(lesson.dataset),
      network(lesson.architecture, backend, batch, bindings),
      feed(backend, network, static_cast<float>(1 / (255 * dataset.deviation)),
           static_cast<float>(dataset.mean / dataset.deviation)) {}

void Learner::Runner::upload(const data::Samples& from, const data::Draw& draw, data::Augmentation augmentation) {
  data::gather(dataset, from, draw, augmentation, feed.pixels(), feed.labels());
  feed.upload();
}

void Learner::bind(std::span<const models::Binding> bindings, bool local_steps) {
  models::Backend& backend = *seat_.backend;
  if (!evaluator_) evaluator_ = std::make_shared<Runner>(lesson_, backend, batch_size_, bindings);
  trainer_ = evaluator_;
  local_.reset();
  local_steps_taken_ = 0;
  next_is_uploaded_ = false;
  if (local_steps) {
    const auto* adagrad = std::get_if<AdaGrad>(&rule_);
    local_ = std::make_unique<models::LocalOptimizer>(backend, lesson_.parameters, bindings,
                                                      adagrad != nullptr ? adagrad->initial_accumulator_value : 0);
    bindings = local_->bindings();
  }
  if (local_steps || own_batch_size_ != batch_size_) {
    trainer_ = std::make_shared<Runner>(lesson_, backend, own_batch_size_, bindings);
  }
}

void Learner::upload_next() {
  trainer_->upload(lesson_.dataset.train, sampler_->next(own_batch_size_), augmentation_);
  next_is_uploaded_ = true;
}

models::Score Learner::learn(const std::function<void(std::size_t)>& on_ready) {
  if (!next_is_uploaded_) trainer_->upload(lesson_.dataset.train, sampler_->last(), augmentation_);
  return trainer_->feed.train(on_ready, [this] { upload_next(); });
}

models::Score Learner::learn_locally(bool is_first, double rate_factor,
                                     const std::function<void(std::size_t)>& on_ready) {
  if (is_first) local_->begin();
  const kernels::StepFactors by{rate_factor, rate_factor, ++local_steps_taken_, std::holds_alternative<AdamW>(rule_)};
  kernels::UpdateStep step;
  std::visit(
      [&](const auto& rule) {
        if constexpr (requires { rule.lr; }) step = kernels::step_of(rule, by);
      },
      rule_);
  return learn([&](std::size_t parameter) {
    local_->update(parameter, step);
    if (!on_ready) return;
    local_->write_change(parameter);
    on_ready(parameter);
  });
}

models::Score Learner::look_at(const data::Samples& from, const data::Draw& draw, models::Pass pass) {
  next_is_uploaded_ = false;
  evaluator_->upload(from, draw);
  return evaluator_->feed.look(draw.samples.size(), pass);
}

std::span<const float> Learner::measure_statistics() {
  if (models::statistics_of(lesson_.architecture).empty()) return {};
  data::Part all(lesson_.dataset.train.size());
  std::iota(all.begin(), all.end(), 0U);
  const auto wanted = std::min(statistics_samples, all.size());
  data::Sampler sampler(std::move(all), seed_, 0);
  for (std::size_t batches = 0; batches * batch_size_ < wanted; ++batches) {
    look_at(lesson_.dataset.train, sampler.next(batch_size_), {.share = 1 / static_cast<float>(batches + 1)});
  }
  return evaluator_->network.read_statistics();
}

models::Score Learner::score(const data::Samples& all, Share share) {
  models::Score score;
  data::Draw draw;
  for (auto first = share.place * batch_size_; first < all.size(); first += share.parts * batch_size_) {
    draw.samples.resize(std::min(batch_size_, all.size() - first));
    std::iota(draw.samples.begin(), draw.samples.end(), static_cast<std::uint32_t>(first));
    score += look_at(all, draw, {.evaluates = true});
  }
  return score;
}

}  // namespace paceline::train
