#pragma once

#include <filesystem>

#include <paceline/snapshot.hpp>

/// A snapshot as a file. Both block, so call them off the worker's loop. Both throw Error, naming the file.
namespace paceline {

/// The file is synced to disk, and appears whole or not at all. If this fails, one that was there is unchanged.
void write_checkpoint(const std::filesystem::path& file, const Snapshot& snapshot);

/// Also of a file or folder that Pin::save() wrote. The Error is of kind `running` if the file is damaged, and `input`
/// if it cannot be opened or is of a later format.
[[nodiscard]] Snapshot read_checkpoint(const std::filesystem::path& path);

}  // namespace paceline
