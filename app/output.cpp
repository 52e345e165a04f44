#include "app/output.hpp"

#include <fstream>
#include <iostream>

#include "base/errors.hpp"

namespace paceline::app {

void require_replaceable(const std::filesystem::path& out, std::string_view start) {
  namespace fs = std::filesystem;
  if (out.empty() || !fs::is_directory(fs::absolute(out).parent_path())) {
    throw input_error("--out '{}': there is no such folder", out.string());
  }
  const auto status = fs::symlink_status(out);
  if (!fs::exists(status)) return;
  if (!fs::is_regular_file(status)) {
    throw input_error("--out {}: it is no plain file; choose another name", out.string());
  }
  std::string found(start.size(), '\0');
  std::ifstream(out).read(found.data(), std::ssize(found));
  if (found == start || fs::is_empty(out)) return;
  throw input_error("--out {}: it holds something else, which is never overwritten; choose another name", out.string());
}

void print_result(const std::function<void(std::ostream&)>& write) {
  write(std::cout);
  if (!std::cout.flush()) throw running_error("cannot write the result: {}", errno_text());
}

}  // namespace paceline::app
