#include "train/trainer.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/errors.hpp"

namespace paceline::train {
namespace {

// So that the error of a mean is about 2% of the deviation between samples.
constexpr std::size_t statistics_samples = 2048;

models::DeviceRequest device_request_of(const Job& job, std::uint32_t rank) {
  return {job.model.device, static_cast<int>(job.model.threads),
          job.model.precision == "fp32" ? models::Precision::fp32 : models::Precision::tf32, rank};
}

// Workers that began at different times must agree on it.
data::Dataset data_of_the_run(const Job& job, const RunFolder& folder, const LogSink& log) {
  const auto record = folder.read_record();
  if (!record) throw input_error("{} has lost its data.json; resume the run", folder.path().string());
  auto settings = data_settings(job);
  settings.patience.log = log;
  auto dataset = dataset_of(settings, record, [](Severity, std::string_view /*the launcher has said it*/) {});
  if (dataset.train_source == record->train_source && dataset.test_source == record->test_source) return dataset;
  throw input_error("{} has grown since the job started; stop the job and resume it", job.data.path);
}

}  // namespace

Trainer::Trainer(const Job& job, std::uint32_t rank, const RunFolder& folder, const LogSink& log)
    : batching_(job.data.batches),
      seed_(static_cast<std::uint64_t>(job.train.seed)),
      batch_size_(static_cast<std::size_t>(job.train.batch)),
      own_batch_size_(batch_of(job, rank)),
      rule_(rule_of(job)),
      augmentation_{static_cast<std::size_t>(job.data.crop), job.data.flip},
      device_choice_(blaming("model.device", [&] { return models::choose_device(device_request_of(job, rank)); })),
      problem_(job, data_of_the_run(job, folder, log)),
      split_(keeps_split(job)
                 ? data::read_split(folder.split_file(), problem_.dataset.train, problem_.dataset.source_rows, seed_)
                 : make_split(job, problem_.dataset)),
      losses_(own_batch_size_) {}

std::optional<Gpu> Trainer::gpu() const {
  if (!device_choice_.gpu) return std::nullopt;
  return Gpu{*device_choice_.gpu, device_choice_.backend->stream().handle()};
}

void Trainer::take_share(Share share, std::uint64_t drawn) {
  if (std::exchange(share_, share) == share) return;
  const data::Samples& all = problem_.dataset.train;
  // So many may join that some must have the same part.
  auto parts = split_.parts_for(std::min(share.parts, all.size()));
  auto sampler = data::sampler_called(batching_, all, problem_.dataset.schema.normalisation, split_.strata.of,
                                      std::move(parts[share.place % parts.size()]),
                                      {seed_, static_cast<std::uint32_t>(share.place), drawn});
  batches_ = std::make_unique<data::BatchQueue>(all, std::move(sampler), own_batch_size_, augmentation_);
  upload_next();
}

void Trainer::bind(std::span<const models::Binding> bindings, bool local_steps) {
  models::Backend& backend = *device_choice_.backend;
  const auto runner = [&](std::size_t batch) {
    return std::make_shared<Runner>(problem_.architecture, problem_.dataset.schema.normalisation, backend, batch,
                                    bindings);
  };
  if (!evaluator_) evaluator_ = runner(batch_size_);
  training_runner_ = evaluator_;
  local_.reset();
  local_steps_taken_ = 0;
  unpushed_steps_ = 0;
  next_is_uploaded_ = false;
  if (local_steps) {
    const auto* adagrad = std::get_if<AdaGrad>(&rule_);
    local_ = std::make_unique<models::LocalOptimizer>(backend, problem_.parameters, bindings,
                                                      adagrad != nullptr ? adagrad->initial_accumulator_value : 0);
    bindings = local_->bindings();
  }
  if (local_steps || own_batch_size_ != batch_size_) training_runner_ = runner(own_batch_size_);
}

void Trainer::upload_next() {
  training_runner_->upload(problem_.dataset.train, batches_->front());
  next_is_uploaded_ = true;
}

models::Score Trainer::learn(const std::function<void(std::size_t)>& on_ready) {
  if (!next_is_uploaded_) upload_next();
  return training_runner_->feed.train(on_ready, [this] {
    std::ranges::transform(training_runner_->network.sample_scores(), losses_.begin(), &kernels::SampleScore::loss);
    batches_->pop(losses_);
    upload_next();
  });
}

models::Score Trainer::learn_locally(double rate_factor) {
  if (unpushed_steps_++ == 0) local_->begin();
  const kernels::StepFactors by{rate_factor, rate_factor, static_cast<double>(++local_steps_taken_),
                                std::holds_alternative<AdamW>(rule_)};
  kernels::UpdateStep step;
  std::visit(
      [&](const auto& rule) {
        if constexpr (requires { rule.lr; }) step = kernels::step_of(rule, by);
      },
      rule_);
  return learn([&](std::size_t parameter) { local_->update(parameter, step); });
}

void Trainer::write_change(const std::function<void(std::size_t)>& on_ready) {
  for (auto parameter = problem_.parameters.size(); parameter-- > 0;) {
    local_->write_change(parameter);
    on_ready(parameter);
  }
  unpushed_steps_ = 0;
}

void Trainer::send_change(std::span<const std::size_t> parameters, const std::function<void(std::size_t)>& on_ready) {
  for (const auto parameter : parameters) {
    local_->send_change(parameter);
    on_ready(parameter);
  }
}

void Trainer::merge(std::span<const std::size_t> parameters, std::uint64_t steps) {
  for (const auto parameter : parameters) local_->merge(parameter);
  unpushed_steps_ -= steps;
}

TableState Trainer::local_state() {
  TableState state{.clock = unpushed_steps_};
  for (std::size_t at = 0; at < problem_.parameters.size(); ++at) {
    auto [start, weights, first, second] = local_->read(at, unpushed_steps_ > 0);
    TensorState& tensor = state.tensors[problem_.parameters[at].name];
    tensor = {problem_.parameters[at].shape, std::move(weights), {}, local_steps_taken_};
    tensor.slots["start"] = std::move(start);
    tensor.slots["first"] = std::move(first);
    tensor.slots["second"] = std::move(second);
  }
  return state;
}

void Trainer::restore_local_state(TableState state) {
  unpushed_steps_ = state.clock;
  for (std::size_t at = 0; at < problem_.parameters.size(); ++at) {
    auto& [shape, weights, slots, steps] = state.tensors[problem_.parameters[at].name];
    local_->restore(
        at, {std::move(slots["start"]), std::move(weights), std::move(slots["first"]), std::move(slots["second"])});
    local_steps_taken_ = steps;
  }
}

models::Score Trainer::look_at(const data::Samples& from, const data::Draw& draw, models::Pass pass) {
  next_is_uploaded_ = false;
  return evaluator_->look_at(from, draw, pass);
}

std::span<const float> Trainer::measure_statistics() {
  if (models::statistics_of(problem_.architecture).empty()) return {};
  const auto size = problem_.dataset.train.size();
  const auto wanted = std::min(statistics_samples, size);
  const auto sampler = data::round_sampler(data::every_sample(size), {seed_});
  for (std::size_t batches = 0; batches * batch_size_ < wanted; ++batches) {
    look_at(problem_.dataset.train, sampler->next(batch_size_), {.share = 1 / static_cast<float>(batches + 1)});
  }
  return evaluator_->network.read_statistics();
}

models::Score Trainer::score(const data::Samples& all, Share share) {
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
