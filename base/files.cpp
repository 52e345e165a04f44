#include "base/files.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "base/errors.hpp"

namespace paceline {

namespace fs = std::filesystem;

namespace {

bool sync_to_disk(const fs::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return false;
  const int cause = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  errno = cause;
  return cause == 0;
}

}  // namespace

Error write_error(const fs::path& path) { return running_error("cannot write {}: {}", path.string(), errno_text()); }

fs::path draft_of(const fs::path& path) {
  std::random_device random;
  // Cut short, since the name itself may be as long as a name can be.
  return path.parent_path() / fmt::format(".{:.48}.{:08x}{:08x}.part", path.filename().string(), random(), random());
}

bool commit_draft(const fs::path& draft, const fs::path& path) {
  if (!sync_to_disk(draft) || std::rename(draft.c_str(), path.c_str()) != 0) return false;
  (void)sync_to_disk(fs::absolute(path).parent_path());  // Some file systems cannot, and the file is whole either way.
  return true;
}

void replace_file(const fs::path& path, const std::function<void(std::ostream&)>& write, Sync sync) {
  const auto draft = draft_of(path);
  std::ofstream file(draft, std::ios::binary);
  if (!file) throw write_error(path);
  try {
    write(file);
    file.close();
    if (!file) throw write_error(path);
    const bool is_in_place =
        sync == Sync::to_disk ? commit_draft(draft, path) : std::rename(draft.c_str(), path.c_str()) == 0;
    if (!is_in_place) throw write_error(path);
  } catch (const std::exception&) {
    ::unlink(draft.c_str());
    throw;
  }
}

void require_replaceable(const fs::path& out, std::string_view start) {
  if (out.empty() || !fs::is_directory(fs::absolute(out).parent_path())) {
    throw input_error("cannot write '{}': there is no such folder", out.string());
  }
  const auto status = fs::symlink_status(out);
  if (!fs::exists(status)) return;
  if (!fs::is_regular_file(status)) {
    throw input_error("cannot write {}: it is no plain file; choose another name", out.string());
  }
  std::string found(start.size(), '\0');
  std::ifstream(out).read(found.data(), std::ssize(found));
  if (found == start || fs::is_empty(out)) return;
  throw input_error("cannot write {}: it holds something else, which is never overwritten; choose another name",
                    out.string());
}

}  // namespace paceline
