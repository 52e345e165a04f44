#include "train/job/job.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <filesystem>

#include "base/errors.hpp"
#include "base/resources.hpp"
#include "data/readers/dataset.hpp"
#include "data/strata.hpp"
#include "train/job/stages.hpp"

namespace paceline::train {
namespace {

// Each thread adds a link for every worker.
constexpr std::int64_t most_default_threads = 4;
constexpr std::size_t max_hidden_layers = 64;
constexpr double default_validation = 0.05;

float single(std::optional<double> value) { return static_cast<float>(value.value_or(0)); }

// A shell leaves the tilde in `--set data.path=~/x` alone.
std::string absolute_path(const std::string& path) {
  const char* home = std::getenv("HOME");
  if (home != nullptr && (path == "~" || path.starts_with("~/"))) return home + path.substr(1);
  return std::filesystem::absolute(path).string();
}

void complete(Job::Data& data) {
  if (!data::is_service(data.path)) data.path = absolute_path(data.path);
  if (!data.test.empty()) data.test = absolute_path(data.test);
  if (std::ranges::count(data::sharding_names(), data.sharding) == 0) data.sharding = absolute_path(data.sharding);
  if (data.shape.size() > 3) {
    throw input_error("data.shape must be [values], [height, width] or [height, width, channels]");
  }
}

// With PyTorch's defaults SGD hardly learns, and AdamW does. A rate, a momentum or a decay is meant for SGD.
void name_optimizer(Job& job) {
  auto& optimizer = job.optimizer;
  optimizer.is_unnamed = !is_workload(job.model.name);
  const bool is_tuned = optimizer.lr || optimizer.momentum != 0 || optimizer.nesterov || optimizer.weight_decay;
  optimizer.name = optimizer.is_unnamed && !is_tuned ? "adamw" : "sgd";
}

void complete_workload(Job& job) {
  const auto& name = job.model.name;
  if (name == "mf") job.optimizer.lr = job.optimizer.lr.value_or(0.02);
  if (name != "lda") job.model.penalty = job.model.penalty.value_or(name == "mf" ? 0.02 : 1);
  const Job::Mode& mode = job.consistency;
  if ((mode.mode != "bsp" && mode.mode != "ssp" && mode.mode != "asp") || !job.stages.empty() || !mode.plugin.empty() ||
      mode.local_steps > 0 || (mode.mode != "bsp" && mode.correction != "auto" && mode.correction != "none")) {
    throw input_error(
        "{} takes the consistency.mode bsp, ssp or asp, with no stages, plugin, correction or local steps", name);
  }
  if (job.cluster.compression != "none")
    throw input_error("cluster.compression is for networks, and {} sends only rows", name);
  if (data::is_service(job.data.path)) throw input_error("a batch service is for networks, and {} reads files", name);
  if (job.model.device == "cuda") throw input_error("model.device is cuda, but {} runs only on a CPU", name);
  if (name == "mf" && job.optimizer.name != "sgd") {
    throw input_error("optimizer.name is {}, but mf is trained by sgd", job.optimizer.name);
  }
}

}  // namespace

std::span<const std::string_view> workload_names() {
  static constexpr std::array<std::string_view, 3> names{"mf", "lda", "lasso"};
  return names;
}

bool is_workload(std::string_view model) { return std::ranges::count(workload_names(), model) > 0; }

void complete(Job& job) {
  if (job.log.trace && !job.log.events) throw input_error("a trace is made from the event log, so it needs log.events");
  if (job.optimizer.name.empty()) name_optimizer(job);
  if (is_workload(job.model.name)) complete_workload(job);
  auto& optimizer = job.optimizer;
  const bool adagrad = optimizer.name == "adagrad";
  optimizer.lr = optimizer.lr.value_or(adagrad ? 1e-2 : 1e-3);
  optimizer.eps = optimizer.eps.value_or(adagrad ? 1e-10 : 1e-8);
  optimizer.weight_decay = optimizer.weight_decay.value_or(optimizer.name == "adamw" ? 1e-2 : 0);
  if (optimizer.name == "sgd" && optimizer.nesterov && single(optimizer.momentum) == 0) {
    throw input_error("optimizer.nesterov needs an optimizer.momentum above 0");
  }
  if (job.cluster.min_workers > job.cluster.workers) {
    throw input_error("cluster.min_workers is {}, but cluster.workers is only {}", job.cluster.min_workers,
                      job.cluster.workers);
  }
  if (auto& cluster = job.cluster; cluster.shard_threads == 0) {
    const auto spare_cores = std::int64_t{usable_cores()} - cluster.workers * job.model.threads;
    cluster.shard_threads = std::clamp<std::int64_t>(spare_cores / cluster.shards, 1, most_default_threads);
  }
  complete(job.data);
  if (job.model.hidden.size() > max_hidden_layers) {
    throw input_error("model.hidden has {} widths, but the limit is {}", job.model.hidden.size(), max_hidden_layers);
  }
  const auto place_plugin = [](Job::Mode& mode) {
    mode.plugin = mode.plugin.empty() ? "" : absolute_path(mode.plugin);
  };
  place_plugin(job.consistency);
  std::ranges::for_each(job.stages, place_plugin);
  if (std::ranges::any_of(stages_of(job), [](const Stage& stage) { return stage.threshold > 0; })) {
    job.data.validation = job.data.validation.value_or(default_validation);
    if (job.data.validation == 0) {
      throw input_error(
          "data.validation is 0, but the switch goes by the validation loss; hold some out, or set "
          "consistency.switch_threshold to 0");
    }
  }
}

std::chrono::milliseconds milliseconds_in(double seconds) {
  return std::chrono::milliseconds(std::llround(seconds * 1000));
}

Options options_of(const Job& job) {
  const auto& cluster = job.cluster;
  bool needs_shards = false;
  std::vector<std::filesystem::path> plugins;
  for (const Stage& stage : stages_of(job)) {
    needs_shards |= !stage.consistency.on_ring;
    if (!stage.plugin_file.empty()) plugins.emplace_back(stage.plugin_file);
  }
  return {.workers = static_cast<std::uint32_t>(cluster.workers),
          .min_workers = static_cast<std::uint32_t>(cluster.min_workers),
          .shards = needs_shards ? static_cast<std::uint32_t>(cluster.shards) : 0,
          .replicas = static_cast<std::uint32_t>(cluster.replicas),
          .shard_threads = static_cast<std::uint32_t>(cluster.shard_threads),
          .transport = transport_called(cluster.transport),
          .encryption = encryption_called(cluster.encryption),
          .rdma = job.rdma,
          .chunk_bytes = static_cast<std::size_t>(cluster.chunk_bytes),
          .window = static_cast<std::uint32_t>(cluster.window),
          .gathers_states = false,
          .timeouts = {.join = milliseconds_in(cluster.join_seconds), .wait = milliseconds_in(cluster.wait_seconds)},
          .trace = job.log.trace,
          .metrics = cluster.metrics,
          .plugins = std::move(plugins)};
}

Rule rule_of(const Job& job) {
  const auto& settings = job.optimizer;
  const float lr = single(settings.lr);
  const float decay = single(settings.weight_decay);
  const float eps = single(settings.eps);
  if (settings.name == "adam") return Adam{lr, settings.betas[0], settings.betas[1], eps, decay};
  if (settings.name == "adamw") return AdamW{lr, settings.betas[0], settings.betas[1], eps, decay};
  if (settings.name == "adagrad") {
    return AdaGrad{lr, single(settings.lr_decay), decay, single(settings.initial_accumulator_value), eps};
  }
  return Sgd{lr, single(settings.momentum), decay, settings.nesterov};
}

std::size_t batch_of(const Job& job, std::uint32_t rank) {
  const auto& batches = job.train.batch_by_worker;
  return static_cast<std::size_t>(rank < batches.size() ? batches[rank] : job.train.batch);
}

Schedule schedule_of(const Job& job, std::size_t epoch_samples) {
  const auto& settings = job.optimizer;
  Schedule schedule{.warmup_samples = samples_in(settings.warmup_epochs, epoch_samples),
                    .total_samples = samples_in(job.train.epochs, epoch_samples),
                    .step_samples = samples_in(settings.step_epochs, epoch_samples),
                    .gamma = settings.gamma};
  if (settings.schedule == "cosine") schedule.kind = Schedule::Kind::cosine;
  if (settings.schedule == "step") schedule.kind = Schedule::Kind::step;
  return schedule;
}

std::uint64_t samples_in(double epochs, std::size_t epoch_samples) {
  // 0.07 × 60000 is 4200.000000000001 in floating point, and is not to become 4201.
  return static_cast<std::uint64_t>(std::ceil(epochs * static_cast<double>(epoch_samples) * (1 - 1e-15)));
}

}  // namespace paceline::train
