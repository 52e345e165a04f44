#include "data/readers/folders.hpp"

#include <algorithm>
#include <array>

#include "base/errors.hpp"
#include "data/readers/columnar.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

namespace fs = std::filesystem;

bool is_partition(const fs::path& path) {
  return path.filename().string().find('=') != std::string::npos && is_folder(path);
}

// NOLINTNEXTLINE(misc-no-recursion): max_depth bounds it.
void add_partition(Entry folder, std::vector<Entry>& files) {
  const auto name = folder.path.filename().string();
  folder.partitions.emplace_back(name.substr(0, name.find('=')), name.substr(name.find('=') + 1));
  if (std::ssize(folder.partitions) > max_depth)
    throw input_error("{} lies more than {} folders deep", folder.name(), max_depth);
  for (const auto& path : list_folder(folder.path)) {
    const Entry inner{path, "", folder.partitions};
    if (is_partition(path)) add_partition(inner, files);
    if (!path.filename().string().starts_with('_') && is_columnar(inner)) files.push_back(inner);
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

void require_plain_table(std::span<const fs::path> paths) {
  for (const auto& path : paths) {
    std::error_code counts_as_absent;
    const auto folder = path.parent_path();
    if (path.filename() == "_temporary")
      throw input_error("{} is still being written, or the job that wrote it failed: it has _temporary",
                        folder.string());
    const auto is_icebergs = [](const fs::path& file) { return file.string().ends_with(".metadata.json"); };
    if (path.filename() == "_delta_log" ||
        (path == paths.front() && fs::exists(folder / ".hoodie", counts_as_absent)) ||
        (path.filename() == "metadata" && is_folder(path) && std::ranges::any_of(list_folder(path), is_icebergs))) {
      throw input_error("{} is a Delta Lake, Hudi or Iceberg table, whose files hold old rows too; save it as Parquet",
                        folder.string());
    }
  }
}

std::vector<Entry> partitioned_files(std::span<const fs::path> paths) {
  std::vector<Entry> files;
  for (const auto& path : paths) {
    if (is_partition(path)) add_partition({path}, files);
  }
  const auto is_stray = [](const fs::path& path) {
    return !path.filename().string().starts_with('_') && is_columnar({path});
  };
  if (const auto stray = std::ranges::find_if(paths, is_stray); !files.empty() && stray != paths.end())
    throw input_error("{} lies beside the partitions of a table, and in none of them; move it", stray->string());
  return files;
}

}  // namespace paceline::data
