#pragma once

#include <filesystem>
#include <vector>

#include "train/job/job.hpp"

namespace paceline::train {

/// A plan, and what ends it.
struct Stage {
  /// Those that a worker takes in one clock of the table.
  [[nodiscard]] std::uint32_t steps_at(std::uint64_t clock) const;

  std::string mode;
  Consistency consistency;
  /// With local steps a worker runs the job's optimizer, and this is the outer one.
  Rule rule;
  std::uint32_t local_steps = 0;
  bool streams = false;                       ///< The table's fragments take turns, and travel during the local steps.
  std::uint32_t momentum_warmup_updates = 0;  ///< Of the outer rule.
  std::filesystem::path plugin_file;

  /// Shares of the job's samples. The last stage has no end.
  double latest = 1;
  double earliest = 0;
  double threshold = 0;  ///< For the validation loss to have settled; 0 if that ends nothing.
  std::size_t window = 0;
  std::size_t evaluations = 0;
};

/// The library's, and those that only a job file has.
[[nodiscard]] std::vector<std::string_view> job_mode_names();

/// At least one. Throws Error, naming the setting, if some do not go together.
[[nodiscard]] std::vector<Stage> stages_of(const Job& job);
/// "bsp", or "allreduce, then asp".
[[nodiscard]] std::string describe(const std::vector<Stage>& stages);

/// The mean of the last `window` relative changes, if there are so many.
[[nodiscard]] std::optional<double> recent_change(std::span<const double> losses, std::size_t window);

}  // namespace paceline::train
