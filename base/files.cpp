#include "base/files.hpp"

#include <unistd.h>

#include <fstream>

#include "base/errors.hpp"

namespace paceline {

namespace fs = std::filesystem;

Error write_error(const fs::path& path) { return running_error("cannot write {}: {}", path.string(), errno_text()); }

void replace_file(const fs::path& path, const std::function<void(std::ostream&)>& write) {
  const auto draft = path.parent_path() / fmt::format(".{}.part", path.filename().string());
  std::ofstream file(draft, std::ios::binary);
  if (!file) throw write_error(path);
  try {
    write(file);
    file.close();
    if (!file || std::rename(draft.c_str(), path.c_str()) != 0) throw write_error(path);
  } catch (const Error&) {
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
