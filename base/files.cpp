#include "base/files.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "base/errors.hpp"
#include "base/system.hpp"

namespace paceline {

namespace fs = std::filesystem;

namespace {

// The file's name may be as long as a name can be.
std::string draft_prefix(const fs::path& path) { return fmt::format("{:.48}.", path.filename().string()); }

}  // namespace

Error write_error(const fs::path& path) { return running_error("cannot write {}: {}", path.string(), errno_text()); }

void Draft::remove_abandoned(const fs::path& folder, std::string_view prefix) {
  std::error_code stays;
  for (const auto& entry : fs::directory_iterator(folder, stays)) {
    const auto name = entry.path().filename().string();
    const auto token = entry.path().stem().extension().string();
    const bool is_a_draft = name.starts_with(fmt::format(".{}", prefix)) && name.ends_with(".part") &&
                            token.size() == 17 && token.find_first_not_of(".0123456789abcdef") == std::string::npos;
    const int descriptor = is_a_draft ? ::open(entry.path().c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK) : -1;
    if (descriptor < 0) continue;
    if (::flock(descriptor, LOCK_EX | LOCK_NB) == 0) fs::remove(entry.path(), stays);
    ::close(descriptor);
  }
}

void Draft::revoke_all(const fs::path& path) {
  std::error_code stays;
  for (const fs::path& file : fs::directory_iterator(fs::absolute(path).parent_path(), stays)) {
    if (file.extension() == ".part" && file.stem().stem().string() + "." == "." + draft_prefix(path))
      fs::remove(file, stays);
  }
}

Draft::Draft(fs::path path) : path_(std::move(path)) {
  const auto prefix = draft_prefix(path_);
  remove_abandoned(fs::absolute(path_).parent_path(), prefix);
  std::random_device random;
  // Another writer may take it for abandoned before it is locked.
  do {
    if (descriptor_ >= 0) ::close(descriptor_);
    draft_ = path_.parent_path() / fmt::format(".{}{:08x}{:08x}.part", prefix, random(), random());
    descriptor_ = ::open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (descriptor_ < 0) throw write_error(path_);
    ::flock(descriptor_, LOCK_EX);
  } while (::access(draft_.c_str(), F_OK) != 0 && errno == ENOENT);
}

Draft::~Draft() {
  ::unlink(draft_.c_str());
  ::close(descriptor_);
}

void Draft::commit(Sync sync) {
  if ((sync == Sync::to_disk && !sync_to_disk(descriptor_)) || std::rename(draft_.c_str(), path_.c_str()) != 0)
    throw write_error(path_);
  const int folder =
      sync == Sync::to_disk ? ::open(fs::absolute(path_).parent_path().c_str(), O_RDONLY | O_CLOEXEC) : -1;
  if (folder < 0) return;
  ::fsync(folder);  // Some file systems cannot, and the file is whole either way.
  ::close(folder);
}

void replace_file(const fs::path& path, const std::function<void(std::ostream&)>& write, Sync sync) {
  Draft draft(path);
  std::ofstream file(draft.path(), std::ios::binary);
  if (file) write(file);
  file.close();
  if (!file) throw write_error(path);
  draft.commit(sync);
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
