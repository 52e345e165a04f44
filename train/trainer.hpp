#pragma once

#include <paceline/snapshot.hpp>
#include <paceline/table.hpp>

#include "models/device_choice.hpp"
#include "models/local_optimizer.hpp"
#include "train/problem.hpp"
#include "train/progress.hpp"
#include "train/runner.hpp"

namespace paceline::train {

/// All that one worker computes, and nothing that it sends. One thread makes it and does its work; the constant
/// members may be read from any.
class Trainer {
 public:
  /// Throws Error, naming the setting, if the data, the model or the device cannot be had.
  Trainer(const Job& job, std::uint32_t rank, const RunFolder& folder, const LogSink& log);

  /// Says where the parameters lie. Call it before the rest, and again when a stage starts. With `local_steps`, it
  /// learns on weights of its own, and its optimizer starts afresh.
  void bind(std::span<const models::Binding> bindings, bool local_steps);
  /// If its share has changed, deals the data again, and goes on from where it would be had it `drawn` so many
  /// samples. Under BSP that is just where it was.
  void take_share(Share share, std::uint64_t drawn);
  /// Writes the gradient for the next batch.
  [[nodiscard]] models::Score learn(const std::function<void(std::size_t parameter)>& on_ready);
  /// One of the local steps between two pushes, at `rate_factor` times the job's rate.
  [[nodiscard]] models::Score learn_locally(double rate_factor);
  [[nodiscard]] std::uint64_t unpushed_steps() const { return unpushed_steps_; }
  /// Writes what those have changed as the gradient.
  void write_change(const std::function<void(std::size_t parameter)>& on_ready);
  /// The same for some parameters, while the steps go on.
  void send_change(std::span<const std::size_t> parameters, const std::function<void(std::size_t parameter)>& on_ready);
  /// Takes the answer to that, which has counted so many `steps`.
  void merge(std::span<const std::size_t> parameters, std::uint64_t steps);
  /// The local optimizer's state, and any unpushed steps; docs/reference/formats.md describes it.
  [[nodiscard]] TableState local_state();
  void restore_local_state(TableState state);
  /// Scores a share of `all`, by the statistics that were last measured.
  [[nodiscard]] models::Score score(const data::Samples& all, Share share);
  /// Measures the statistics of batch normalisation, in the order of statistics_of(). They follow from the weights and
  /// from batches that every worker draws alike, so all agree on them whatever their shares, with no message.
  std::span<const float> measure_statistics();
  /// What it has waited for batches since the last call.
  [[nodiscard]] double take_data_wait_seconds() { return batches_->take_wait_seconds(); }

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const models::DeviceChoice& device_choice() const { return device_choice_; }
  /// Where the table is to lie.
  [[nodiscard]] std::optional<Gpu> gpu() const;

 private:
  void upload_next();
  models::Score look_at(const data::Samples& from, const data::Draw& draw, models::Pass pass);

  std::string batching_;
  std::uint64_t seed_;
  std::size_t batch_size_;  // The job's, in which every worker evaluates.
  std::size_t own_batch_size_;
  Rule rule_;
  data::Augmentation augmentation_;
  models::DeviceChoice device_choice_;
  Problem problem_;
  Share share_;
  data::Split split_;
  std::unique_ptr<data::BatchQueue> batches_;  // Its front is the next step's.
  std::vector<float> losses_;
  bool next_is_uploaded_ = false;
  std::unique_ptr<models::LocalOptimizer> local_;
  std::uint32_t local_steps_taken_ = 0;
  std::uint64_t unpushed_steps_ = 0;
  std::shared_ptr<Runner> evaluator_;
  std::shared_ptr<Runner> training_runner_;  // The same, unless it has other weights or another batch size.
};

}  // namespace paceline::train
