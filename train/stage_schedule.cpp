#include "train/stage_schedule.hpp"

#include <limits>

#include <fmt/format.h>

namespace paceline::train {
namespace {

constexpr auto never = std::numeric_limits<std::uint64_t>::max();

}  // namespace

StageSchedule::StageSchedule(const Job& job, std::size_t epoch_samples)
    : stages_(stages_of(job)), epochs_(job.train.epochs), epoch_samples_(epoch_samples) {}

std::size_t StageSchedule::index_at(const Progress& progress) const {
  return std::min(progress.switches.size(), stages_.size() - 1);
}

std::uint64_t StageSchedule::next_validation(const Progress& progress) const {
  const Stage& now = stages_[index_at(progress)];
  if (now.threshold == 0) return never;
  const auto interval = samples_at(1 / static_cast<double>(now.evaluations));
  return (progress.validated_at / interval + 1) * interval;
}

std::uint64_t StageSchedule::latest_end(const Progress& progress) const {
  return is_in_last(progress) ? never : samples_at(stages_[index_at(progress)].latest);
}

std::string StageSchedule::reason_to_end(const Progress& progress, std::uint64_t samples) const {
  if (is_in_last(progress) || samples >= samples_at(1)) return "";
  const Stage& now = stages_[index_at(progress)];
  // Only just after a validation, so that a cut for a checkpoint decides nothing.
  const bool may_settle = now.threshold > 0 && progress.validated_at == samples && samples >= samples_at(now.earliest);
  if (const auto change = recent_change(progress.losses, now.window);
      may_settle && change && *change <= now.threshold) {
    return fmt::format("the validation loss settled: its last {} changes averaged {:.1f}%, and the threshold is {:g}%",
                       now.window, 100 * *change, 100 * now.threshold);
  }
  if (samples < latest_end(progress)) return "";
  return fmt::format("the stage reached its latest point, {:g}% of the job", 100 * now.latest);
}

bool StageSchedule::advance(Progress& progress, std::uint64_t samples) const {
  auto reason = reason_to_end(progress, samples);
  if (reason.empty()) return false;
  const double epoch = static_cast<double>(samples) / static_cast<double>(epoch_samples_);
  progress.switches.push_back({epoch, stages_[index_at(progress) + 1].mode, std::move(reason)});
  progress.losses.clear();
  progress.validated_at = samples;
  return true;
}

}  // namespace paceline::train
