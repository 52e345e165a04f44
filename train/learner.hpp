#pragma once

#include <paceline/error.hpp>
#include <paceline/table.hpp>

#include "data/batches.hpp"
#include "models/feed.hpp"
#include "models/local_optimizer.hpp"
#include "models/seat.hpp"
#include "train/job/job.hpp"
#include "train/progress.hpp"

namespace paceline::train {

/// A job's data, and the model that suits it.
struct Lesson {
  /// Throws Error, naming the setting, if either cannot be had.
  explicit Lesson(const Job& job);

  data::Dataset dataset;
  models::Architecture architecture;
  std::vector<models::Parameter> parameters;
};

/// All that one worker computes, and nothing that it sends. One thread makes it and does its work; the constant
/// members may be read from any.
class Learner {
 public:
  /// Throws Error, naming the setting, if the data, the model or the device cannot be had.
  Learner(const Job& job, std::uint32_t rank);

  /// Says where the parameters lie. Call it before the rest, and again when a stage starts. With `local_steps`, it
  /// learns on weights of its own, and its optimizer starts afresh.
  void bind(std::span<const models::Binding> bindings, bool local_steps);
  /// If its share has changed, deals the data again, and goes on from where it would be had it `drawn` so many
  /// samples. Under BSP that is just where it was.
  void take_share(Share share, std::uint64_t drawn);
  /// Writes the gradient for the next batch.
  [[nodiscard]] models::Score learn(const std::function<void(std::size_t parameter)>& on_ready);
  /// One of the local steps between two pushes, at `rate_factor` times the job's rate. Only the last is given
  /// `on_ready`, and writes the change since the first as the gradient.
  [[nodiscard]] models::Score learn_locally(bool is_first, double rate_factor,
                                            const std::function<void(std::size_t parameter)>& on_ready);
  /// Scores a share of `all`, by the statistics that were last measured.
  [[nodiscard]] models::Score score(const data::Samples& all, Share share);
  /// Measures the statistics of batch normalisation, in the order of statistics_of(). They follow from the weights and
  /// from batches that every worker draws alike, so all agree on them whatever their shares, with no message.
  std::span<const float> measure_statistics();

  [[nodiscard]] const Lesson& lesson() const { return lesson_; }
  [[nodiscard]] const models::Seat& seat() const { return seat_; }
  /// Where the table is to lie.
  [[nodiscard]] std::optional<Gpu> gpu() const;

 private:
  struct Runner {
    Runner(const Lesson& lesson, models::Backend& backend, std::size_t batch,
           std::span<const models::Binding> bindings);
    void upload(const data::Samples& from, const data::Draw& draw, data::Augmentation augmentation = {});

    const data::Dataset& dataset;
    models::Network network;
    models::Feed feed;
  };

  void upload_next();
  models::Score look_at(const data::Samples& from, const data::Draw& draw, models::Pass pass);

  std::string sharding_;
  std::uint64_t seed_;
  std::size_t batch_size_;  // The job's, in which every worker evaluates.
  std::size_t own_batch_size_;
  Rule rule_;
  data::Augmentation augmentation_;
  models::Seat seat_;
  Lesson lesson_;
  Share share_;
  std::unique_ptr<data::Sampler> sampler_;  // Its last draw is the next step's.
  bool next_is_uploaded_ = false;
  std::unique_ptr<models::LocalOptimizer> local_;
  double local_steps_taken_ = 0;
  std::shared_ptr<Runner> evaluator_;
  std::shared_ptr<Runner> trainer_;  // The same, unless it has other weights or another batch size.
};

/// Calls `action`, and puts the setting's name before any Error.
template <class Action>
auto blaming(std::string_view setting, Action action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error(std::string(setting) + ": " + error.what(), error.kind());
  }
}

}  // namespace paceline::train
