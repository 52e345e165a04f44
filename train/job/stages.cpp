#include "train/job/stages.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "base/errors.hpp"

namespace paceline::train {
namespace {

constexpr std::int64_t default_local_steps = 10;
constexpr std::int64_t default_fragments = 5;
constexpr double default_outer_momentum = 0.5;
constexpr std::uint32_t outer_momentum_warmup_updates = 30;
constexpr std::int64_t default_stretch = 12;
constexpr std::int64_t most_stretch = 1000;

// The modes that are the library's with other defaults.
Job::Mode expanded(Job::Mode mode) {
  const bool is_diloco = mode.mode == "diloco" || mode.mode == "streaming-diloco";
  if (is_diloco) mode.outer_momentum = mode.outer_momentum.value_or(default_outer_momentum);
  if (is_diloco || mode.mode == "local-sgd") {
    mode.mode = "bsp";
    if (mode.local_steps == 0) mode.local_steps = default_local_steps;
  }
  return mode;
}

std::vector<Job::Mode> modes_of(const Job& job) {
  if (!job.stages.empty()) return job.stages;
  if (job.consistency.mode != "switch") return {job.consistency};
  std::vector<Job::Mode> modes(2, job.consistency);
  modes[0].mode = job.cluster.compression == "none" ? "allreduce" : "bsp";
  modes[0].plugin.clear();
  modes[0].switch_latest = modes[0].switch_latest.value_or(0.3);
  modes[0].switch_threshold = modes[0].switch_threshold.value_or(0.05);
  modes[1].mode = "asp";
  return modes;
}

Consistency consistency_of(const Job::Mode& mode, std::int64_t workers) {
  const auto stretch = mode.staleness_max == 0 ? default_stretch : mode.staleness_max - mode.staleness;
  const auto quorum = mode.quorum == 0 ? std::max<std::int64_t>(1, 3 * workers / 4) : mode.quorum;
  Consistency consistency = asp();
  if (mode.plugin.empty()) {
    consistency =
        mode_preset(mode.mode, {static_cast<std::uint32_t>(mode.staleness),
                                static_cast<std::uint32_t>(std::clamp<std::int64_t>(stretch, 1, most_stretch)),
                                static_cast<std::uint32_t>(quorum)});
  } else {
    consistency.plugin = Plugin(std::filesystem::path(mode.plugin).filename().string(), mode.plugin_settings);
  }
  if (consistency.stretch > 0 && consistency.stretch != stretch) {
    throw input_error("consistency.staleness_max is {}, but must be 1 to {} above consistency.staleness, which is {}",
                      mode.staleness_max, most_stretch, mode.staleness);
  }
  if (consistency.quorum && consistency.quorum->distinct && quorum > workers) {
    throw input_error("consistency.quorum is {}, but {} waits for different workers, and there are {}", quorum,
                      mode.mode, workers);
  }
  if (consistency.in_rounds) return consistency;  // Nothing is stale, so the rest has no use.
  if (mode.push_scale) consistency.push_scale = static_cast<float>(*mode.push_scale);
  if (mode.look_ahead) consistency.look_ahead = static_cast<float>(*mode.look_ahead);
  if (mode.correction_strength) consistency.correction_strength = static_cast<float>(*mode.correction_strength);
  consistency.correction = correction_called(mode.correction);
  return consistency;
}

std::uint32_t fragments_of(const Job::Mode& mode) {
  if (!mode.plugin.empty()) throw input_error("streaming-diloco works in rounds, so it takes no consistency.plugin");
  if (mode.fragments > mode.local_steps) {
    throw input_error("consistency.fragments is {}, but each needs a step to travel in, and local_steps is {}",
                      mode.fragments, mode.local_steps);
  }
  return static_cast<std::uint32_t>(mode.fragments != 0 ? mode.fragments
                                                        : std::min(default_fragments, mode.local_steps));
}

// The table is cut once, for all stages.
void share_fragments(std::vector<Stage>& stages) {
  const auto first = std::ranges::find_if(stages, &Stage::streams);
  const auto fragments = first != stages.end() ? first->consistency.fragments : 1;
  for (Stage& stage : stages) {
    if (stage.streams && stage.consistency.fragments != fragments) {
      throw input_error("one stage has {} fragments and another {}; give all the same consistency.fragments", fragments,
                        stage.consistency.fragments);
    }
    stage.consistency.fragments = fragments;
  }
}

Stage stage_of(const Job& job, const Job::Mode& written) {
  const Job::Mode mode = expanded(written);
  Stage stage{.mode = mode.plugin.empty() ? written.mode : std::filesystem::path(mode.plugin).filename().string(),
              .consistency = consistency_of(mode, job.cluster.workers),
              .rule = rule_of(job),
              .local_steps = static_cast<std::uint32_t>(mode.local_steps),
              .streams = written.mode == "streaming-diloco",
              .plugin_file = mode.plugin};
  stage.consistency.compression = {codec_called(job.cluster.compression), job.cluster.top_k_share};
  if (stage.local_steps == 0) return stage;
  if (stage.streams) stage.consistency.fragments = fragments_of(mode);
  if (mode.outer_momentum != written.outer_momentum)
    stage.momentum_warmup_updates = outer_momentum_warmup_updates * stage.consistency.fragments;
  const auto momentum = static_cast<float>(mode.outer_momentum.value_or(0));
  stage.rule = Sgd{.lr = static_cast<float>(mode.outer_lr.value_or(1)), .momentum = momentum, .nesterov = momentum > 0};
  return stage;
}

void set_end(Stage& stage, const Job::Mode& mode, std::size_t number, double start) {
  stage.threshold = mode.switch_threshold.value_or(0);
  if (!mode.switch_latest && stage.threshold == 0) {
    throw input_error("stage {} is not the last, so it needs switch_latest or switch_threshold to end it", number);
  }
  stage.latest = mode.switch_latest.value_or(1);
  stage.earliest = mode.switch_earliest;
  stage.window = static_cast<std::size_t>(mode.switch_window);
  stage.evaluations = static_cast<std::size_t>(mode.switch_evaluations);
  if (stage.earliest > stage.latest) {
    throw input_error("switch_earliest is {}, which is after switch_latest, {}", stage.earliest, stage.latest);
  }
  if (stage.latest < start) {
    throw input_error("stage {} ends by {} of the job, but the one before may go on until {}", number, stage.latest,
                      start);
  }
}

}  // namespace

std::uint32_t Stage::steps_at(std::uint64_t clock) const {
  const std::uint64_t parts = streams ? consistency.fragments : 1;
  const std::uint64_t steps = std::max(local_steps, 1U);
  return static_cast<std::uint32_t>((clock % parts + 1) * steps / parts - clock % parts * steps / parts);
}

std::vector<std::string_view> job_mode_names() {
  std::vector<std::string_view> names(mode_names().begin(), mode_names().end());
  names.insert(names.end(), {"switch", "local-sgd", "diloco", "streaming-diloco"});
  return names;
}

std::vector<Stage> stages_of(const Job& job) {
  const auto modes = modes_of(job);
  std::vector<Stage> stages;
  double start = 0;
  for (const Job::Mode& mode : modes) {
    const auto number = stages.size() + 1;
    if (mode.mode == "switch") throw input_error("stage {} has the mode switch, which is itself two stages", number);
    stages.push_back(stage_of(job, mode));
    if (number < modes.size()) set_end(stages.back(), mode, number, start);
    start = mode.switch_latest.value_or(start);
  }
  share_fragments(stages);
  return stages;
}

std::string describe(const std::vector<Stage>& stages) {
  std::string text;
  for (const Stage& stage : stages) {
    text += (text.empty() ? "" : ", then ") + stage.mode;
    if (stage.local_steps > 0) text += fmt::format(" with {} local steps", stage.local_steps);
    if (stage.streams) text += fmt::format(" and {} fragments", stage.consistency.fragments);
  }
  return text;
}

std::optional<double> recent_change(std::span<const double> losses, std::size_t window) {
  if (losses.size() <= window) return std::nullopt;
  double sum = 0;
  for (auto at = losses.size() - window; at < losses.size(); ++at) {
    if (losses[at] != losses[at - 1]) sum += std::abs(losses[at] - losses[at - 1]) / losses[at - 1];
  }
  return sum / static_cast<double>(window);
}

}  // namespace paceline::train
