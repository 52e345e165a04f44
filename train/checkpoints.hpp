#pragma once

#include <paceline/log.hpp>
#include <paceline/snapshot.hpp>

#include "models/architecture.hpp"
#include "train/progress.hpp"

/// The checkpoints of a run folder. All of these block, and throw Error.
namespace paceline::train {

class Workload;

constexpr const char* table_name = "model";

/// Of a job's snapshot, which has that table, dense or sparse.
[[nodiscard]] std::uint64_t samples_of(const Snapshot& snapshot);

struct Checkpoint {
  Snapshot snapshot;
  Progress progress;
  std::optional<data::Record> record;  ///< Not for a workload, nor from the first release.
  std::filesystem::path file;

  [[nodiscard]] std::uint64_t samples() const { return samples_of(snapshot); }
};

/// Returns where the checkpoint at `samples` is to be written, after removing what failed saves have left.
[[nodiscard]] std::filesystem::path prepare_checkpoint(const RunFolder& folder, std::uint64_t samples);
/// Once that is written: all but the newest `keep`.
void remove_old_checkpoints(const RunFolder& folder, std::uint64_t samples, std::size_t keep);

/// A worker's part of the checkpoint at `samples`: the state of its local steps. It is written before the rest.
void save_part(const RunFolder& folder, std::uint64_t samples, std::uint32_t rank, TableState state);
[[nodiscard]] TableState read_part(const RunFolder& folder, std::uint64_t samples, std::uint32_t rank);

/// The newest that is whole, or nothing if there never was one. Newer ones that are damaged are named and set aside.
[[nodiscard]] std::optional<Checkpoint> newest_checkpoint(const RunFolder& folder, const LogSink& log);

/// Each throws Error, naming the difference, unless the job can go on from it. The first comes before the others.
void require_same_settings(const Checkpoint& checkpoint, const Job& job);
void require_same_tensors(const Checkpoint& checkpoint, std::span<const models::Parameter> parameters);
void require_same_workload(const Checkpoint& checkpoint, const Workload& workload);

}  // namespace paceline::train
