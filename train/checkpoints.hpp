#pragma once

#include <paceline/log.hpp>
#include <paceline/snapshot.hpp>

#include "models/architecture.hpp"
#include "train/progress.hpp"

/// The checkpoints of a run folder. All of these block, and throw Error.
namespace paceline::train {

constexpr const char* table_name = "model";

/// Of a job's snapshot, which has that table, dense or sparse.
[[nodiscard]] std::uint64_t samples_of(const Snapshot& snapshot);

struct Checkpoint {
  Snapshot snapshot;
  Progress progress;
  std::filesystem::path file;

  [[nodiscard]] std::uint64_t samples() const { return samples_of(snapshot); }
};

/// Puts `progress` in place of the workers' states. Then removes all but the newest `keep`.
void save_checkpoint(const RunFolder& folder, Snapshot& snapshot, const Progress& progress, std::size_t keep);

/// The newest that is whole, or nothing if there never was one. Newer ones that are damaged are named and set aside.
[[nodiscard]] std::optional<Checkpoint> newest_checkpoint(const RunFolder& folder, const LogSink& log);

/// Throws Error, naming the difference, unless this job can go on from it.
void require_same_model(const Checkpoint& checkpoint, const Job& job, std::span<const models::Parameter> parameters);
void require_same_workload(const Checkpoint& checkpoint, const Job& job, const std::string& description);

}  // namespace paceline::train
