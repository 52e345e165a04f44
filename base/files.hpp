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

/// A sync may take seconds, so an event loop does without, for files that matter only while a job runs.
enum class Sync : std::uint8_t { to_disk, none };

/// A new, hidden file that is to replace `path`, and that no other writer on any host uses. It is locked while it
/// lives, and so the drafts that killed writers have left are known and removed.
class Draft {
 public:
  /// Throws Error, as does commit().
  explicit Draft(std::filesystem::path path);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  [[nodiscard]] const std::filesystem::path& path() const { return draft_; }
  void commit(Sync sync = Sync::to_disk);

  /// For the files in `folder` whose names start with `prefix`.
  static void remove_abandoned(const std::filesystem::path& folder, std::string_view prefix);
  /// Removes the drafts of `path` whose writers live too, so that none of those can commit.
  static void revoke_all(const std::filesystem::path& path);

 private:
  std::filesystem::path path_;
  std::filesystem::path draft_;
  int descriptor_ = -1;
};

/// The file appears whole or not at all. Throws Error.
void replace_file(const std::filesystem::path& path, const std::function<void(std::ostream&)>& write,
                  Sync sync = Sync::to_disk);

/// Throws Error unless `out` names a new or empty file in a folder that exists, or one that starts as ours do.
void require_replaceable(const std::filesystem::path& out, std::string_view start);

}  // namespace paceline
