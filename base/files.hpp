#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <ostream>
#include <string_view>

#include <paceline/error.hpp>

namespace paceline {

/// With the cause that errno has.
[[nodiscard]] Error write_error(const std::filesystem::path& path);

/// A hidden name beside `path`, ending in ".part", that no other writer on any host uses.
[[nodiscard]] std::filesystem::path draft_of(const std::filesystem::path& path);
/// Syncs the draft, renames it, and syncs the folder. Returns false, with errno set, if `path` is as it was.
[[nodiscard]] bool commit_draft(const std::filesystem::path& draft, const std::filesystem::path& path);

/// A sync may take seconds, so an event loop does without, for files that matter only while a job runs.
enum class Sync : std::uint8_t { to_disk, none };

/// The file appears whole or not at all. Throws Error.
void replace_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write,
                  Sync sync = Sync::to_disk);

/// Throws Error unless `out` names a new or empty file in a folder that exists, or one that starts as ours do.
void require_replaceable(const std::filesystem::path& out, std::string_view start);

}  // namespace paceline
