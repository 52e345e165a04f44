#include "train/job/settings.hpp"

#include <algorithm>

#include "data/sampler.hpp"
#include "data/strata.hpp"
#include "models/architecture.hpp"
#include "train/job/stages.hpp"

namespace paceline::train {
namespace {

constexpr Range size{0, 1e30};  // Within a float.
constexpr Range positive{1e-30, 1e30};
constexpr Range share{0, 0.999999};

std::vector<std::string_view> all(std::span<const std::string_view> names) { return {names.begin(), names.end()}; }

}  // namespace

std::vector<Setting> settings_of(Job::Mode& mode) {
  return {
      {"consistency.mode", &mode.mode, {}, job_mode_names()},
      {"consistency.staleness", &mode.staleness, {0, 1e9}},
      {"consistency.staleness_max", &mode.staleness_max, {0, 1e9}},
      {"consistency.quorum", &mode.quorum, {0, 1e6}},
      {"consistency.push_scale", &mode.push_scale, positive},
      {"consistency.look_ahead", &mode.look_ahead, {0, 100}},
      {"consistency.correction", &mode.correction, {}, all(correction_names())},
      {"consistency.correction_strength", &mode.correction_strength, positive},
      {"consistency.local_steps", &mode.local_steps, {0, 1e6}},
      {"consistency.fragments", &mode.fragments, {0, 1000}},
      {"consistency.outer_lr", &mode.outer_lr, positive},
      {"consistency.outer_momentum", &mode.outer_momentum, share},
      {"consistency.plugin", &mode.plugin},
      {"consistency.plugin_settings", &mode.plugin_settings},
      {"consistency.switch_latest", &mode.switch_latest, {0, 1}},
      {"consistency.switch_earliest", &mode.switch_earliest, {0, 1}},
      {"consistency.switch_threshold", &mode.switch_threshold, {0, 1}},
      {"consistency.switch_window", &mode.switch_window, {1, 1000}},
      {"consistency.switch_evaluations", &mode.switch_evaluations, {1, 10000}},
  };
}

std::vector<Setting> settings_of(Job& job) {
  constexpr Range epochs{0, 1e6, true};
  constexpr Range column{1, 1 << 20};
  constexpr Range delay_ms{0, 3.6e6};
  auto& optimizer = job.optimizer;
  auto model_names = all(models::model_names());
  model_names.insert(model_names.end(), workload_names().begin(), workload_names().end());
  std::vector<Setting> settings{
      {"cluster.workers", &job.cluster.workers, {1, 256}},
      {"cluster.min_workers", &job.cluster.min_workers, {1, 256}},
      {"cluster.shards", &job.cluster.shards, {1, 256}},
      {"cluster.shard_threads", &job.cluster.shard_threads, {0, 16}},
      {"cluster.replicas", &job.cluster.replicas, {0, 2}},
      {"cluster.transport", &job.cluster.transport, {}, all(transport_names())},
      {"cluster.encryption", &job.cluster.encryption, {}, all(encryption_names())},
      {"cluster.compression", &job.cluster.compression, {}, all(codec_names())},
      {"cluster.top_k_share", &job.cluster.top_k_share, {0, 0.5, true}},
      {"cluster.colocate", &job.cluster.colocate},
      {"cluster.address", &job.cluster.address},
      {"cluster.interface", &job.cluster.interface},
      {"cluster.coordinator", &job.cluster.coordinator},
      {"cluster.metrics", &job.cluster.metrics},
      {"cluster.chunk_bytes", &job.cluster.chunk_bytes, {4096, 64 << 20}},
      {"cluster.window", &job.cluster.window, {0, 32}},
      {"cluster.cache_bytes", &job.cluster.cache_bytes, {0, 0x1p40}},
      {"cluster.join_seconds", &job.cluster.join_seconds, {1, 1e7}},
      {"cluster.wait_seconds", &job.cluster.wait_seconds, {1, 1e7}},
      {"model.name", &job.model.name, {}, model_names},
      {"model.hidden", &job.model.hidden, {1, 65536}},
      {"model.device", &job.model.device, {}, {"auto", "cpu", "cuda"}},
      {"model.precision", &job.model.precision, {}, {"tf32", "fp32"}},
      {"model.threads", &job.model.threads, {1, 1024}},
      {"model.rank", &job.model.rank, {1, 4096}},
      {"model.topics", &job.model.topics, {1, 4096}},
      {"model.alpha", &job.model.alpha, {1e-6, 1e6}},
      {"model.beta", &job.model.beta, {1e-6, 1e6}},
      {"model.penalty", &job.model.penalty, size},
      {"model.damping", &job.model.damping, {1, 1e6}},
      {"data.path", &job.data.path},
      {"data.test", &job.data.test},
      {"data.test_share", &job.data.test_share, {0, 0.5}},
      {"data.label", &job.data.label, column},
      {"data.user", &job.data.user, column},
      {"data.item", &job.data.item, column},
      {"data.ignore", &job.data.ignore, column},
      {"data.keep", &job.data.keep, column},
      {"data.shape", &job.data.shape, column},
      {"data.sharding", &job.data.sharding, {}, all(data::sharding_names()), true},
      {"data.clusters", &job.data.clusters, {0, 4096}},
      {"data.batches", &job.data.batches, {}, all(data::batching_names())},
      {"data.crop", &job.data.crop, {0, 1024}},
      {"data.flip", &job.data.flip},
      {"data.validation", &job.data.validation, {0, 0.5}},
      {"data.min_count", &job.data.min_count, {1, 1e9}},
      {"data.stop_words", &job.data.stop_words},
      {"train.epochs", &job.train.epochs, epochs},
      {"train.batch", &job.train.batch, {1, 65536}},
      {"train.batch_by_worker", &job.train.batch_by_worker, {1, 65536}},
      {"train.seed", &job.train.seed, {0, 0x1p63}},
      {"optimizer.name", &optimizer.name, {}, {"sgd", "adam", "adamw", "adagrad"}},
      {"optimizer.lr", &optimizer.lr, size},
      {"optimizer.momentum", &optimizer.momentum, share},
      {"optimizer.nesterov", &optimizer.nesterov},
      {"optimizer.weight_decay", &optimizer.weight_decay, size},
      {"optimizer.betas", &optimizer.betas, share},
      {"optimizer.eps", &optimizer.eps, positive},
      {"optimizer.lr_decay", &optimizer.lr_decay, size},
      {"optimizer.initial_accumulator_value", &optimizer.initial_accumulator_value, size},
      {"optimizer.schedule", &optimizer.schedule, {}, {"constant", "cosine", "step"}},
      {"optimizer.warmup_epochs", &optimizer.warmup_epochs, {0, epochs.most}},
      {"optimizer.step_epochs", &optimizer.step_epochs, epochs},
      {"optimizer.gamma", &optimizer.gamma, size},
  };
  std::ranges::copy(settings_of(job.consistency), std::back_inserter(settings));
  settings.insert(settings.end(),
                  {
                      {"straggler.kind", &job.straggler.kind, {}, {"none", "fixed", "rotating", "random"}},
                      {"straggler.delay_ms", &job.straggler.delay_ms, delay_ms},
                      {"straggler.base_ms", &job.straggler.base_ms, delay_ms},
                      {"checkpoint.every_seconds", &job.checkpoint.every_seconds, {0, 1e7}},
                      {"checkpoint.keep", &job.checkpoint.keep, {1, 1e6}},
                      {"checkpoint.grace_seconds", &job.checkpoint.grace_seconds, {0, 1e7}},
                      {"log.events", &job.log.events},
                      {"log.trace", &job.log.trace},
                  });
  for (const auto& field : job.rdma.fields()) {
    const Range range{static_cast<double>(field.least), static_cast<double>(field.most)};
    std::visit([&](auto* value) { settings.push_back({field.key, value, range}); }, field.value);
  }
  return settings;
}

}  // namespace paceline::train
