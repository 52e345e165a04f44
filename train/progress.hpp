#pragma once

#include <optional>
#include <string>
#include <vector>

#include "models/score.hpp"
#include "train/run_folder.hpp"

/// How a job stands. Every worker holds the same Progress, so any can take over the reporting and the saving, and all
/// that they decide together follows from the statuses of one cut.
namespace paceline::train {

/// Sums over workers and time.
struct Tally {
  models::Score train;        ///< Since the last evaluation.
  double train_seconds = 0;   ///< By one worker's watch.
  double worker_seconds = 0;  ///< By everyone's.
  double wait_seconds = 0;
  double data_wait_seconds = 0;
  std::uint64_t bytes_pushed = 0;
  std::uint64_t staleness_max = 0;
  std::uint64_t workers_lost = 0;
  std::uint64_t pushes_dropped = 0;
  Setbacks setbacks;
  bool sent_encrypted = false;
  bool sent_in_clear = false;  ///< To another host.
};

/// A checkpoint stores this, so a field may be added but never changed.
struct Progress {
  std::string model;
  std::string optimizer;
  Metrics last;  ///< Of the last evaluation; it has no samples before the first.
  Tally total;
  std::vector<Switch> switches;
  std::vector<double> losses;  ///< On the validation set, in this stage.
  std::uint64_t validated_at = 0;
  bool has_outer_rule = false;  ///< The table's state is that of the rule behind local steps, not the optimizer's.
  std::string workload;         ///< Its description, if the model is one.
  /// Only in a checkpoint with local steps: the ranks that have written a part of it.
  std::vector<std::uint32_t> parts;
};

/// One of `parts` shares of the work.
struct Share {
  std::size_t place = 0;
  std::size_t parts = 0;

  friend bool operator==(Share, Share) = default;
};

/// What a worker brings to a cut.
struct WorkerStatus {
  std::optional<Progress> progress;  ///< As of the cut before; empty until it has been told.
  Tally since;
  models::Score test;
  models::Score validation;
  Share tested;
  std::size_t planned = 0;  ///< The stage whose plan the table has after this cut.
  Share held;               ///< Of a workload's items.
  bool is_sound = false;    ///< A workload's tables have been repaired, and nobody has pushed since.
  bool stops = false;
  bool saves = false;      ///< A checkpoint is due.
  std::string failure;     ///< Why its part of one was not written.
  bool has_saved = false;  ///< The job's last files are written.
  /// The evictions that it has heard of, and how many of them `progress` has. Workers hear of one at different cuts.
  std::uint32_t lost = 0;
  std::uint32_t lost_counted = 0;
};

/// The statuses of one cut, made one.
struct JobStatus {
  std::optional<Progress> progress;
  std::optional<models::Score> test;  ///< If the shares cover the test set.
  std::optional<models::Score> validation;
  std::size_t planned = 0;
  bool is_dealt = false;  ///< What the workers hold covers the items.
  bool is_sound = false;
  bool stops = false;
  bool saves = false;
  std::string failure;
  std::vector<std::uint32_t> ranks;  ///< With local steps: of those that brought a status.
  bool has_saved = false;
  std::uint32_t lost_counted = 0;
};

[[nodiscard]] std::string text_of(const WorkerStatus& status);
[[nodiscard]] JobStatus job_status_of(const std::vector<std::string>& statuses);
[[nodiscard]] std::string text_of(const JobStatus& all);
[[nodiscard]] JobStatus job_status_in(const std::string& text);

[[nodiscard]] std::string text_of(const Progress& progress);
/// Throws Error if it is none.
[[nodiscard]] Progress progress_of(const std::string& text);

}  // namespace paceline::train
