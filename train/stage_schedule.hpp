#pragma once

#include "train/job/stages.hpp"
#include "train/progress.hpp"

namespace paceline::train {

/// Says when a job moves from one stage to the next. It goes by the job's Progress alone, so all workers agree.
class StageSchedule {
 public:
  StageSchedule(const Job& job, std::size_t epoch_samples);

  /// A job may be resumed with fewer stages than it had reached.
  [[nodiscard]] std::size_t index_at(const Progress& progress) const;
  [[nodiscard]] const Stage& stage(std::size_t index) const { return stages_[index]; }
  /// The samples at which the validation loss is next wanted, and at which the stage ends at the latest.
  [[nodiscard]] std::uint64_t next_validation(const Progress& progress) const;
  [[nodiscard]] std::uint64_t latest_end(const Progress& progress) const;

  /// Moves on if the stage is over at `samples`, and returns whether it was.
  bool advance(Progress& progress, std::uint64_t samples) const;

 private:
  [[nodiscard]] bool is_in_last(const Progress& progress) const { return index_at(progress) + 1 == stages_.size(); }
  [[nodiscard]] std::uint64_t samples_at(double share) const { return samples_in(share * epochs_, epoch_samples_); }
  [[nodiscard]] std::string reason_to_end(const Progress& progress, std::uint64_t samples) const;

  std::vector<Stage> stages_;
  double epochs_;
  std::size_t epoch_samples_;
};

}  // namespace paceline::train
