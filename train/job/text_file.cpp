#include "train/job/text_file.hpp"

#include <iconv.h>

#include <fstream>

#include "base/errors.hpp"

namespace paceline::train {
namespace {

constexpr std::size_t max_file_bytes = std::size_t{1} << 20;
// This also bounds how deep a dotted key can nest.
constexpr std::size_t max_line_bytes = std::size_t{8} << 10;

std::string from_utf16(std::string bytes, const std::string& name) {
  std::string text(2 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t from_left = bytes.size();
  std::size_t to_left = text.size();
  iconv_t converter = ::iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) != -1) {
    ::iconv(converter, &from, &from_left, &to, &to_left);
    ::iconv_close(converter);
  }
  if (from_left != 0) throw input_error("{} starts like UTF-16 but cannot be read as that; save it as UTF-8", name);
  text.resize(text.size() - to_left);
  return text;
}

}  // namespace

std::string read_text_file(const std::filesystem::path& path) {
  const auto name = path.string();
  std::ifstream file(path, std::ios::binary);
  std::string raw(max_file_bytes + 1, '\0');
  if (!file || file.read(raw.data(), std::ssize(raw)).bad())
    throw input_error("cannot read {}: {}", name, errno_text());
  raw.resize(static_cast<std::size_t>(file.gcount()));
  if (raw.size() > max_file_bytes) throw input_error("{} is larger than the limit of 1 MiB", name);
  if (raw.starts_with("\xFF\xFE") || raw.starts_with("\xFE\xFF")) raw = from_utf16(raw, name);

  std::string text;
  std::size_t line = 1;
  std::size_t line_start = 0;
  for (std::size_t at = raw.starts_with("\xEF\xBB\xBF") ? 3 : 0; at < raw.size(); ++at) {
    if (raw.compare(at, 2, "\r\n") == 0) continue;
    text += raw[at] == '\r' ? '\n' : raw[at];
    if (text.back() == '\n') {
      ++line;
      line_start = text.size();
    }
    if (text.size() - line_start > max_line_bytes)
      throw input_error("{}:{}: the line is longer than 8 KiB", name, line);
  }
  return text;
}

}  // namespace paceline::train
