#include "data/readers/folders.hpp"

#include <algorithm>
#include <array>
#include <fstream>

#include <nlohmann/json.hpp>

#include "base/errors.hpp"
#include "data/readers/columnar.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

namespace fs = std::filesystem;

bool is_partition(const fs::path& path) {
  return path.filename().string().find('=') != std::string::npos && is_folder(path);
}

// Databricks keeps the parts that a write has replaced, and lists them in its marker.
bool lists_old_parts(const fs::path& marker, std::span<const fs::path> paths) {
  const auto commit = nlohmann::json::parse(std::ifstream(marker), nullptr, false);
  return commit.contains("removed") && std::ranges::any_of(paths, [&](const fs::path& path) {
           const auto& removed = commit["removed"];
           return std::find(removed.begin(), removed.end(), path.filename().string()) != removed.end();
         });
}

void require_plain_folder(const fs::path& folder) {
  constexpr std::string_view started = "_started_";
  const auto paths = list_folder(folder);
  const auto has = [&](const std::string& name) {
    std::error_code counts_as_absent;
    return fs::exists(folder / name, counts_as_absent);
  };
  const auto is_icebergs = [](const fs::path& file) { return file.string().ends_with(".metadata.json"); };
  bool has_log = has("_delta_log") || has(".hoodie") || has("_spark_metadata") ||
                 (is_folder(folder / "metadata") && std::ranges::any_of(list_folder(folder / "metadata"), is_icebergs));
  for (const auto& path : paths) {
    const auto name = path.filename().string();
    if (name == "_temporary" || (name.starts_with(started) && !has("_committed_" + name.substr(started.size())))) {
      throw input_error("{} is still being written, or the job that wrote it failed: it has {}", folder.string(), name);
    }
    has_log = has_log || (name.starts_with("_committed_") && lists_old_parts(path, paths));
  }
  if (!has_log) return;
  throw input_error(
      "{} has a log of which files count, as a Delta Lake, Hudi or Iceberg table does; save it as plain Parquet",
      folder.string());
}

// NOLINTNEXTLINE(misc-no-recursion): max_depth bounds it.
void add_partition(Entry folder, Partitions& to) {
  const auto name = folder.path.filename().string();
  folder.partitions.emplace_back(name.substr(0, name.find('=')), name.substr(name.find('=') + 1));
  if (std::ssize(folder.partitions) > max_depth)
    throw input_error("{} lies more than {} folders deep", folder.name(), max_depth);
  require_plain_folder(folder.path);
  for (const auto& path : list_folder(folder.path)) {
    const Entry inner{path, "", folder.partitions};
    if (is_partition(path)) {
      add_partition(inner, to);
    } else if (!path.filename().string().starts_with('_')) {
      is_columnar(inner) ? to.files.push_back(inner) : to.others.push_back(path);
    }
  }
}

}  // namespace

bool is_folder(const fs::path& path) {
  std::error_code counts_as_file;
  return fs::is_directory(path, counts_as_file);
}

std::vector<fs::path> list_folder(const fs::path& folder) {
  constexpr std::array hidden{"__macosx", "_success", "thumbs.db", "desktop.ini"};
  std::error_code error;
  std::vector<fs::path> paths;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const auto name = lower(entry.path().filename().string());
    const bool is_hidden = name.starts_with('.') || name.starts_with("~$") || std::ranges::count(hidden, name) > 0;
    std::error_code is_kept;  // A broken link is named when it is read.
    if (!is_hidden && !entry.is_other(is_kept)) paths.push_back(entry.path());
  }
  if (error) throw input_error("cannot read the folder {}: {}", folder.string(), error.message());
  std::ranges::sort(paths);
  return paths;
}

void require_plain_table(const fs::path& folder) {
  std::error_code shows_when_listed;
  auto own = fs::canonical(folder, shows_when_listed);
  require_plain_folder(folder);
  while (is_partition(own)) require_plain_folder(own = own.parent_path());
}

Partitions partitions_among(std::span<const fs::path> paths) {
  Partitions partitions;
  for (const auto& path : paths) {
    if (is_partition(path)) {
      add_partition({path}, partitions);
    } else if (is_folder(path) && !path.filename().string().starts_with('_')) {
      partitions.others.push_back(path);
    }
  }
  return partitions;
}

void require_every_shard(std::span<const Entry> files) {
  constexpr std::string_view of = "-of-0";
  const auto name = files.front().path.filename().string();
  const auto at = name.find(of);
  if (at == std::string::npos || !is_columnar(files.front())) return;
  const auto count = std::strtoull(name.c_str() + at + of.size() - 1, nullptr, 10);
  if (count == files.size()) return;
  throw input_error("{} is one of {} files, but its folder has {} of them; to train on those alone, rename them part-*",
                    files.front().name(), count, files.size());
}

}  // namespace paceline::data
