#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <paceline/options.hpp>
#include <paceline/plan.hpp>

namespace paceline::train {

/// A job file's settings, with their defaults. docs/reference/job-file.md says what each means.
struct Job {
  struct Cluster {
    std::int64_t workers = 2;
    std::int64_t min_workers = 1;
    std::int64_t shards = 1;
    std::int64_t shard_threads = 0;
    std::int64_t replicas = 0;
    std::string transport = "auto";
    std::string encryption = "auto";
    std::string compression = "none";
    double top_k_share = Compression().share;
    bool colocate = false;
    std::string address;
    std::string interface;
    std::string coordinator;
    std::string metrics;
    std::int64_t chunk_bytes = static_cast<std::int64_t>(Options().chunk_bytes);
    std::int64_t window = 0;
    std::int64_t cache_bytes = std::int64_t{64} << 20;
    double join_seconds = 60;
    double wait_seconds = 600;
  } cluster;

  RdmaSettings rdma;

  struct Model {
    std::string name = "mlp";
    std::vector<std::int64_t> hidden{512, 256};
    std::string device = "auto";
    std::string precision = "tf32";
    std::int64_t threads = 1;
    std::int64_t rank = 10;
    std::int64_t topics = 20;
    double alpha = 0.1;
    double beta = 0.01;
    std::optional<double> penalty;
    std::optional<double> damping;
  } model;

  struct Data {
    std::string path = "/usr/share/datasets/fashion-mnist";
    std::string test;
    double test_share = 0.2;
    std::string label;
    std::string user;
    std::string item;
    std::vector<std::string> ignore;
    std::vector<std::string> keep;
    std::vector<std::int64_t> shape;
    std::string sharding = "stratified";  ///< A name, or an absolute path.
    std::int64_t clusters = 0;
    std::string batches = "shuffled";
    std::int64_t crop = 0;
    bool flip = false;
    std::optional<double> validation;
    std::int64_t min_count = 1;
    bool stop_words = true;
  } data;

  struct Train {
    double epochs = 10;
    std::int64_t batch = 64;
    std::vector<std::int64_t> batch_by_worker;
    std::int64_t seed = 0;
  } train;

  /// The defaults of the optional ones depend on the optimizer.
  struct Optimizer {
    std::string name;
    bool is_unnamed = false;  ///< The job is a network's, and left the name to complete().
    std::optional<double> lr;
    double momentum = 0;
    bool nesterov = false;
    std::optional<double> weight_decay;
    std::array<double, 2> betas{0.9, 0.999};
    std::optional<double> eps;
    double lr_decay = 0;
    double initial_accumulator_value = 0;
    std::string schedule = "constant";
    double warmup_epochs = 0;
    double step_epochs = 1;
    double gamma = 0.1;
  } optimizer;

  struct Mode {
    std::string mode = "bsp";
    std::int64_t staleness = 3;
    std::int64_t staleness_max = 0;
    std::int64_t quorum = 0;
    std::optional<double> push_scale;
    std::optional<double> look_ahead;
    std::string correction = "auto";
    std::optional<double> correction_strength;
    std::int64_t local_steps = 0;
    std::int64_t fragments = 0;
    std::optional<double> outer_lr;
    std::optional<double> outer_momentum;
    std::string plugin;
    std::string plugin_settings;
    std::optional<double> switch_latest;
    double switch_earliest = 0;
    std::optional<double> switch_threshold;
    std::int64_t switch_window = 5;
    std::int64_t switch_evaluations = 40;
  } consistency;
  /// If there are any, they stand in the place of `consistency`, from which they took what they do not say.
  std::vector<Mode> stages;

  struct Straggler {
    std::string kind = "none";
    double delay_ms = 0;
    double base_ms = 0;
  } straggler;

  struct Checkpoint {
    double every_seconds = 60;
    std::int64_t keep = 3;
    double grace_seconds = 4;
  } checkpoint;

  struct Log {
    bool events = true;
    bool trace = false;
  } log;
};

/// The models that are no networks, and lie in sparse tables.
[[nodiscard]] std::span<const std::string_view> workload_names();
[[nodiscard]] bool is_workload(std::string_view model);

/// Fills in the defaults that depend on other settings, and throws Error, naming the setting, if some do not go
/// together.
void complete(Job& job);

// These take a completed job, and say what it means to the runtime.
[[nodiscard]] Options options_of(const Job& job);
[[nodiscard]] Rule rule_of(const Job& job);
[[nodiscard]] std::size_t batch_of(const Job& job, std::uint32_t rank);
[[nodiscard]] Schedule schedule_of(const Job& job, std::size_t epoch_samples);

[[nodiscard]] std::chrono::milliseconds milliseconds_in(double seconds);

/// Rounded up, so that no length above 0 comes to nothing.
[[nodiscard]] std::uint64_t samples_in(double epochs, std::size_t epoch_samples);

}  // namespace paceline::train
