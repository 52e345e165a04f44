#pragma once

#include "data/readers/stream.hpp"

/// What lies in a folder of data. All throw Error.
namespace paceline::data {

/// Of folders. It also ends a loop of links.
constexpr int max_depth = 8;

[[nodiscard]] bool is_folder(const std::filesystem::path& path);
/// In order, without the files that systems hide there.
[[nodiscard]] std::vector<std::filesystem::path> list_folder(const std::filesystem::path& folder);

/// Takes a folder's listing. Throws if its files are not simply the table: if it is still being written, or has a log
/// that says which of them count.
void require_plain_table(std::span<const std::filesystem::path> paths);
/// The Parquet and Arrow files under those of a listing's folders that have names such as `year=2024`.
[[nodiscard]] std::vector<Entry> partitioned_files(std::span<const std::filesystem::path> paths);

}  // namespace paceline::data
