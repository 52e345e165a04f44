#include <sys/file.h>
#include <sys/stat.h>

#include "runtime/checkpoint/file.hpp"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr const char* manifest_name = "index.ckpt";

// What a draft and its parts have in common.
std::string token_of(const fs::path& file) { return file.stem().extension().string(); }

}  // namespace

CheckpointDraft::CheckpointDraft(const fs::path& path, bool is_sharded)
    : folder_(is_sharded ? fs::absolute(path) : fs::path()) {
  if (is_sharded && ::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) throw write_error(path);
  draft_ = std::make_unique<Draft>(is_sharded ? folder_ / manifest_name : path);
}

void CheckpointDraft::discard() noexcept {
  if (!draft_) return;
  remove_parts([own = token_of(file())](const std::string& token) { return token == own; });
  draft_.reset();
  ::rmdir(folder_.c_str());  // Only if it is empty.
}

// The lock keeps another job from committing between our rename and our look at its parts.
void CheckpointDraft::commit() {
  const File lock(::open(folder_.c_str(), O_RDONLY | O_CLOEXEC));
  if (lock) ::flock(lock.get(), LOCK_EX);
  for (const auto& name : kept_) {
    if (::access((folder_ / name).c_str(), F_OK) == 0) continue;
    throw running_error("cannot write the checkpoint {}: its link {} was removed meanwhile", folder_.string(), name);
  }
  draft_->commit();
  const auto own = token_of(std::exchange(draft_, nullptr)->path());
  remove_parts([&](const std::string& token) {
    return token != own && ::access((folder_ / fmt::format(".{}{}.part", manifest_name, token)).c_str(), F_OK) != 0 &&
           errno == ENOENT;
  });
}

void CheckpointDraft::revoke_all(const fs::path& path, bool is_sharded) {
  Draft::revoke_all(is_sharded ? path / manifest_name : path);
}

void CheckpointDraft::remove_parts(const std::function<bool(const std::string&)>& is_unused) const {
  std::error_code stays;
  for (const fs::path& part : fs::directory_iterator(folder_, stays)) {
    const auto token = token_of(part);
    if (token.size() == 17 && part.stem().stem() == "part" && is_unused(token) && !kept_.contains(part.filename()))
      fs::remove(part, stays);
  }
}

fs::path CheckpointDraft::part_beside(const fs::path& draft, std::string_view owner) {
  const bool is_seen = draft.stem().stem() == fmt::format(".{}", manifest_name) && ::access(draft.c_str(), F_OK) == 0 &&
                       ::access(draft.parent_path().c_str(), W_OK) == 0;
  return is_seen ? draft.parent_path() / fmt::format("part{}.{}", token_of(draft), owner) : fs::path();
}

std::optional<fs::path> find_checkpoint(const fs::path& path) {
  std::error_code shows_on_reading;
  if (fs::symlink_status(path, shows_on_reading).type() == fs::file_type::not_found) return std::nullopt;
  if (fs::exists(path / manifest_name, shows_on_reading)) return path / manifest_name;
  for (const fs::path& file : fs::directory_iterator(path, shows_on_reading)) {
    if (file.stem().stem() == fmt::format(".{}", manifest_name)) return std::nullopt;
  }
  return fs::is_directory(path, shows_on_reading) && fs::is_empty(path, shows_on_reading) ? std::nullopt
                                                                                          : std::optional(path);
}

}  // namespace paceline
