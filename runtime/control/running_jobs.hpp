#pragma once

#include <filesystem>

#include "runtime/wire/role.hpp"

/// From a run folder to the coordinators that run in it. docs/formats.md describes the files.
namespace paceline {

/// Tells where a coordinator listens, for as long as this lives. Several jobs may share a folder.
class CoordinatorFile {
 public:
  /// Throws Error.
  CoordinatorFile(const Options& options, const std::string& listening);
  CoordinatorFile(const CoordinatorFile&) = delete;
  CoordinatorFile& operator=(const CoordinatorFile&) = delete;
  ~CoordinatorFile();

 private:
  std::filesystem::path file_;
};

/// `options`, for a visit to the coordinator of `paceline train` in `run`. Throws Error if the run is not under way.
[[nodiscard]] Options aimed_at_training(const std::filesystem::path& run, Options options);

/// lines_of() the job at HOST:PORT, or of each that runs in a folder. Throws Error if there is none.
awaitable<std::vector<std::string>> status_table(std::string place);

}  // namespace paceline
