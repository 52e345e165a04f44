#include "train/checkpoints.hpp"

#include <algorithm>

#include <fmt/ranges.h>
#include <paceline/checkpoint.hpp>

#include "base/errors.hpp"
#include "train/lesson.hpp"

namespace paceline::train {
namespace {

namespace fs = std::filesystem;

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

Checkpoint read(const fs::path& file) {
  Snapshot snapshot = read_checkpoint(file);
  const bool is_ours = snapshot.workers.size() == 1 &&
                       (snapshot.tables.contains(table_name) || snapshot.sparse_tables.contains(table_name));
  auto progress = blaming(file.string(), [&] { return progress_of(is_ours ? snapshot.workers.front() : ""); });
  return {std::move(snapshot), std::move(progress), file};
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

void save_checkpoint(const RunFolder& folder, Snapshot& snapshot, const Progress& progress, std::size_t keep) {
  std::error_code shows_below;
  fs::create_directory(folder.checkpoints(), shows_below);
  for (const auto& draft : files_in(folder, ".part")) fs::remove(draft, shows_below);  // Of a save that was killed.

  const auto file = folder.checkpoints() / fmt::format("samples-{:016}.ckpt", samples_of(snapshot));
  snapshot.workers = {text_of(progress)};
  write_checkpoint(file, snapshot);
  const auto files = files_in(folder, ".ckpt");
  for (auto older = keep; older < files.size(); ++older) fs::remove(files[older], shows_below);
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

void require_same_model(const Checkpoint& checkpoint, const Job& job, std::span<const models::Parameter> parameters) {
  require_same(checkpoint, "model.name", checkpoint.progress.model, job.model.name);
  require_same(checkpoint, "optimizer.name", checkpoint.progress.optimizer, job.optimizer.name);
  const auto& tensors = checkpoint.snapshot.tables.at(table_name).tensors;
  const auto text = [](const std::vector<std::size_t>& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); };
  for (const auto& parameter : parameters) {
    const auto found = tensors.find(parameter.name);
    const auto theirs = found == tensors.end() ? "missing" : text(found->second.shape);
    require_same(checkpoint, "tensor " + parameter.name, theirs, text(parameter.shape));
  }
}

void require_same_workload(const Checkpoint& checkpoint, const Job& job, const std::string& description) {
  require_same(checkpoint, "model.name", checkpoint.progress.model, job.model.name);
  require_same(checkpoint, "the model", checkpoint.progress.workload, description);
}

}  // namespace paceline::train
