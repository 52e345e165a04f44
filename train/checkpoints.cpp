#include "train/checkpoints.hpp"

#include <algorithm>

#include <fmt/ranges.h>
#include <paceline/checkpoint.hpp>

#include "base/errors.hpp"
#include "train/problem.hpp"
#include "train/workloads/workload.hpp"

namespace paceline::train {
namespace {

namespace fs = std::filesystem;

constexpr const char* part_table_name = "local";

std::string stem_at(std::uint64_t samples) { return fmt::format("samples-{:016}", samples); }

fs::path part_file(const RunFolder& folder, std::uint64_t samples, std::uint32_t rank) {
  return folder.checkpoints() / fmt::format("{}.worker-{}.local", stem_at(samples), rank);
}

// Newest first: a name holds the samples, padded to one width.
std::vector<fs::path> files_in(const RunFolder& folder, std::string_view extension) {
  std::vector<fs::path> files;
  std::error_code error;
  for (const auto& entry : fs::directory_iterator(folder.checkpoints(), error)) {
    const fs::path& file = entry.path();
    if (file.filename().string().starts_with("samples-") && file.extension() == extension) files.push_back(file);
  }
  if (error && error != std::errc::no_such_file_or_directory) {
    throw input_error("cannot read the folder {}: {}", folder.checkpoints().string(), error.message());
  }
  std::ranges::sort(files, std::greater());
  return files;
}

// Those of later checkpoints may be on their way.
void remove_unused_parts(const RunFolder& folder, const std::string& newest_stem) {
  std::error_code stays;
  for (const auto& part : files_in(folder, ".local")) {
    const auto stem = part.stem().stem().string();
    if (stem < newest_stem && !fs::exists(folder.checkpoints() / (stem + ".ckpt"), stays) && !stays)
      fs::remove(part, stays);
  }
}

Checkpoint read(const fs::path& file) {
  Snapshot snapshot = read_checkpoint(file);
  const bool is_ours = !snapshot.workers.empty() &&
                       (snapshot.tables.contains(table_name) || snapshot.sparse_tables.contains(table_name));
  Checkpoint checkpoint{.file = file};
  blaming(file.string(), [&] {
    checkpoint.progress = progress_of(is_ours ? snapshot.workers.front() : "");
    if (snapshot.workers.size() > 1) checkpoint.record = data::record_of(snapshot.workers[1]);
  });
  checkpoint.snapshot = std::move(snapshot);
  return checkpoint;
}

void require_same(const Checkpoint& checkpoint, std::string_view what, std::string_view theirs, std::string_view ours) {
  if (theirs == ours) return;
  throw input_error("cannot resume from {}: {} is {} there, but {} in this job", checkpoint.file.string(), what, theirs,
                    ours);
}

}  // namespace

std::uint64_t samples_of(const Snapshot& snapshot) {
  const auto dense = snapshot.tables.find(table_name);
  return dense != snapshot.tables.end() ? dense->second.samples : snapshot.sparse_tables.at(table_name).samples;
}

fs::path prepare_checkpoint(const RunFolder& folder, std::uint64_t samples) {
  std::error_code shows_on_writing;
  fs::create_directory(folder.checkpoints(), shows_on_writing);
  Draft::remove_abandoned(folder.checkpoints(), "samples-");
  remove_unused_parts(folder, stem_at(samples));  // Of saves that failed, as for lack of the room that they take.
  return folder.checkpoints() / (stem_at(samples) + ".ckpt");
}

void remove_old_checkpoints(const RunFolder& folder, std::uint64_t samples, std::size_t keep) {
  std::error_code stays;
  const auto files = files_in(folder, ".ckpt");
  for (auto older = keep; older < files.size(); ++older) fs::remove(files[older], stays);
  remove_unused_parts(folder, stem_at(samples));
}

void save_part(const RunFolder& folder, std::uint64_t samples, std::uint32_t rank, TableState state) {
  std::error_code shows_below;
  fs::create_directory(folder.checkpoints(), shows_below);
  Snapshot snapshot;
  snapshot.tables[part_table_name] = std::move(state);
  write_checkpoint(part_file(folder, samples, rank), snapshot);
}

TableState read_part(const RunFolder& folder, std::uint64_t samples, std::uint32_t rank) {
  return std::move(read_checkpoint(part_file(folder, samples, rank)).tables[part_table_name]);
}

std::optional<Checkpoint> newest_checkpoint(const RunFolder& folder, const LogSink& log) {
  std::vector<std::pair<fs::path, std::string>> damaged;
  for (const auto& file : files_in(folder, ".ckpt")) {
    try {
      Checkpoint checkpoint = read(file);
      for (const auto& [other, why] : damaged) {
        std::error_code stays;
        fs::rename(other, other.string() + ".damaged", stays);
        log(Severity::warning, fmt::format("{}; it is set aside, and the one before is used", why));
      }
      return checkpoint;
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::input) throw;
      damaged.emplace_back(file, error.what());
    }
  }
  if (damaged.empty()) return std::nullopt;
  throw input_error("{}, and no earlier one is whole; restore a copy, or start a new run", damaged.front().second);
}

void require_same_settings(const Checkpoint& checkpoint, const Job& job) {
  require_same(checkpoint, "model.name", checkpoint.progress.model, job.model.name);
  if (!is_workload(job.model.name))
    require_same(checkpoint, "optimizer.name", checkpoint.progress.optimizer, job.optimizer.name);
}

void require_same_tensors(const Checkpoint& checkpoint, std::span<const models::Parameter> parameters) {
  const auto& tensors = checkpoint.snapshot.tables.at(table_name).tensors;
  const auto text = [](const std::vector<std::size_t>& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); };
  for (const auto& parameter : parameters) {
    const auto found = tensors.find(parameter.name);
    const auto theirs = found == tensors.end() ? "missing" : text(found->second.shape);
    require_same(checkpoint, "tensor " + parameter.name, theirs, text(parameter.shape));
  }
}

void require_same_workload(const Checkpoint& checkpoint, const Workload& workload) {
  if (workload.is_described_by(checkpoint.progress.workload)) return;
  require_same(checkpoint, "the model", checkpoint.progress.workload, workload.description());
}

}  // namespace paceline::train
