#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "base/files.hpp"
#include "data/readers/record.hpp"
#include "models/safetensors.hpp"
#include "train/job/job.hpp"

namespace paceline::train {

struct Metrics {
  double epoch = 0;
  std::uint64_t samples = 0;
  double train_seconds = 0;
  double train_loss = 0;  ///< The mean since the line before.
  double test_loss = 0;
  double test_accuracy = 0;
  double validation_loss = -1;  ///< Negative if nothing is held out.
  /// Of a sparse workload, and otherwise negative. One has no accuracy, and a negative test_loss if it has none.
  double objective = -1;
  std::uint64_t clocks = 0;

  [[nodiscard]] double samples_per_second() const { return static_cast<double>(samples) / train_seconds; }
};

/// The start of a further stage.
struct Switch {
  double epoch = 0;
  std::string mode;
  std::string reason;
};

/// What lost shards and coordinators have cost a run so far.
struct Setbacks {
  void raise_to(const Setbacks& other) {
    shards_lost = std::max(shards_lost, other.shards_lost);
    coordinators_lost = std::max(coordinators_lost, other.coordinators_lost);
    samples_redone = std::max(samples_redone, other.samples_redone);
    longest_stall_seconds = std::max(longest_stall_seconds, other.longest_stall_seconds);
  }

  std::uint64_t shards_lost = 0;
  std::uint64_t coordinators_lost = 0;
  std::uint64_t samples_redone = 0;
  double longest_stall_seconds = 0;
};

struct Summary {
  Metrics last;
  std::string transport;
  bool encrypted = false;
  std::string device;
  std::string gpu_path;
  std::uint64_t staleness_max = 0;
  double wait_fraction = 0;
  double data_wait_fraction = 0;
  std::uint64_t bytes_pushed = 0;
  std::uint64_t workers_lost = 0;
  Setbacks setbacks;
  std::uint64_t pushes_dropped = 0;
  std::vector<Switch> switches;
};

/// What a run leaves behind; docs/reference/formats.md describes it. A file appears whole or not at all. Methods throw
/// Error.
class RunFolder {
 public:
  /// Makes the folder of a new run, at `wanted` or else under runs/, and saves the job there. It refuses a folder that
  /// holds any file of an earlier run.
  [[nodiscard]] static RunFolder create(const std::filesystem::path& wanted, const Job& job);
  /// Throws Error unless create() made it.
  [[nodiscard]] static RunFolder existing(const std::filesystem::path& path);
  explicit RunFolder(std::filesystem::path path) : path_(std::move(path)) {}

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::filesystem::path job_file() const { return path_ / "job.toml"; }
  [[nodiscard]] std::filesystem::path process_list() const { return path_ / "processes.json"; }
  [[nodiscard]] std::filesystem::path split_file() const { return path_ / "split.csv"; }
  [[nodiscard]] std::filesystem::path model_file() const { return path_ / "model.safetensors"; }
  [[nodiscard]] std::filesystem::path checkpoints() const { return path_ / "checkpoints"; }
  [[nodiscard]] bool is_finished() const;

  /// Readies it for `job` to go on in.
  void reopen(const Job& job) const;
  void write_record(const data::Record& record) const;
  /// Nothing if the run is a workload's, or began before runs had one.
  [[nodiscard]] std::optional<data::Record> read_record() const;
  void append_metrics(const Metrics& metrics) const;
  /// Keeps the lines before `last`, and has that follow them if it has any samples.
  void rewind_metrics(const Metrics& last) const;
  void write_model(std::span<const models::SavedTensor> tensors, std::map<std::string, std::string> metadata) const;
  void write_summary(const Summary& summary) const;

 private:
  [[nodiscard]] bool claim() const;

  std::filesystem::path path_;
};

}  // namespace paceline::train
