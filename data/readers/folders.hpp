#pragma once

#include "data/readers/stream.hpp"

/// What lies in a folder of data. All throw Error.
namespace paceline::data {

/// Of folders. It also ends a loop of links.
constexpr int max_depth = 8;

[[nodiscard]] bool is_folder(const std::filesystem::path& path);
/// In order, without the files that systems hide there.
[[nodiscard]] std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

/// Throws if a folder's files are not simply the table: if it is still being written, or has a log that says which of
/// them count.
void require_plain_table(const std::filesystem::path& folder);
/// Throws if they have names such as `train-00000-of-00003.parquet`, and some are missing.
void require_every_shard(std::span<const Entry> files);

struct Partitions {
  std::vector<Entry> files;                   ///< Parquet or Arrow, under folders such as `year=2024`.
  std::vector<std::filesystem::path> others;  ///< Other files under those, and other folders.
};
/// Takes a folder's listing.
[[nodiscard]] Partitions partitions_among(std::span<const std::filesystem::path> paths);

}  // namespace paceline::data
