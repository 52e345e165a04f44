#pragma once

#include <filesystem>
#include <span>
#include <string>

#include "train/job/job.hpp"

namespace paceline::train {

/// Reads a job file, applies `overrides` ("KEY=VALUE"), and completes the job. Keys and choices may be in any case.
/// Throws Error with one line that names the file and line, or the setting. With an empty path, only the overrides
/// count. `workers` is for a simulation, which may have more than a file allows.
[[nodiscard]] Job load_job(const std::filesystem::path& file, std::span<const std::string> overrides = {},
                           std::optional<std::uint32_t> workers = {});

/// Every setting, as a job file that loads to the same job.
[[nodiscard]] std::string job_text(Job job);

}  // namespace paceline::train
