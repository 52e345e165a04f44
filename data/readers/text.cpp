#include "data/readers/text.hpp"

#include <iconv.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <cstring>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t block_bytes = std::size_t{64} << 10;
constexpr std::size_t cited_bytes = 40;

}  // namespace

Lines::Lines(const Entry& entry, std::size_t max_line_kib) : stream_(entry), max_line_kib_(max_line_kib) {}

bool Lines::refill() {
  buffer_.resize(block_bytes);
  buffer_.resize(stream_.read(std::as_writable_bytes(std::span(buffer_))));
  const bool is_first = !std::exchange(has_started_, true);
  if (is_first && buffer_.starts_with("\xFF\xFE")) encoding_ = "UTF-16LE";
  if (is_first && buffer_.starts_with("\xFE\xFF")) encoding_ = "UTF-16BE";
  if (encoding_ != nullptr) {
    const bool is_last = buffer_.size() < block_bytes;
    undecoded_ += buffer_;
    std::string_view rest = undecoded_;
    buffer_ = decode(rest, encoding_);
    if (rest.size() > (is_last ? 0 : 2)) {
      throw input_error("{} starts like UTF-16 but cannot be read as that; save it as UTF-8", name());
    }
    undecoded_.erase(0, undecoded_.size() - rest.size());
  }
  if (buffer_.find('\0') != std::string::npos) throw input_error("{} is not a text file", name());
  at_ = is_first && buffer_.starts_with("\xEF\xBB\xBF") ? 3 : 0;
  return at_ < buffer_.size();
}

bool Lines::next(std::string& line) {
  line.clear();
  while (at_ < buffer_.size() || refill()) {
    if (std::exchange(follows_return_, false) && buffer_[at_] == '\n') {
      ++at_;
      continue;
    }
    const auto length = std::strcspn(&buffer_[at_], "\r\n");
    line.append(buffer_, at_, length);
    if (line.size() > max_line_kib_ << 10) {
      throw input_error("{}:{}: the line is longer than {} KiB", name(), number_ + 1, max_line_kib_);
    }
    at_ += length;
    if (at_ == buffer_.size()) continue;
    follows_return_ = buffer_[at_++] == '\r';
    ++number_;
    return true;
  }
  number_ += line.empty() ? 0 : 1;
  return !line.empty();
}

std::string decode(std::string_view& bytes, const char* encoding) {
  std::string text(3 * bytes.size(), '\0');
  char* from = const_cast<char*>(bytes.data());
  char* to = text.data();
  std::size_t from_left = bytes.size();
  std::size_t to_left = text.size();
  iconv_t converter = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) != -1) {
    ::iconv(converter, &from, &from_left, &to, &to_left);
    ::iconv_close(converter);
  }
  bytes.remove_prefix(bytes.size() - from_left);
  text.resize(text.size() - to_left);
  return text;
}

std::string as_utf8(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char letter) { return letter < 0x80; })) return std::string(text);
  // glibc takes sequences past Unicode's end for UTF-8, and those start with these bytes.
  if (std::ranges::all_of(text, [](unsigned char letter) { return letter < 0xF4; })) {
    auto rest = text;
    if (auto same = decode(rest, "UTF-8"); rest.empty()) return same;
  }
  std::string result = decode(text, "CP1252");
  while (!text.empty()) {  // Five bytes mean nothing there.
    text.remove_prefix(1);
    result += "\uFFFD" + decode(text, "CP1252");
  }
  return result;
}

std::string lower(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return result;
}

std::string_view trimmed(std::string_view text) {
  const auto is_blank = [](char letter) { return letter == ' ' || letter == '\t'; };
  while (!text.empty() && is_blank(text.front())) text.remove_prefix(1);
  while (!text.empty() && is_blank(text.back())) text.remove_suffix(1);
  return text;
}

std::string cited(std::string_view text) {
  auto length = std::min(text.size(), cited_bytes);
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;  // Not within a letter.
  return fmt::format("'{}{}'", as_utf8(text.substr(0, length)), length < text.size() ? "..." : "");
}

std::optional<double> number_in(std::string_view text) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double value = 0;
  const auto [end, status] = std::from_chars(text.begin(), text.end(), value);
  if (end != text.end() || status == std::errc::invalid_argument) return std::nullopt;
  return status == std::errc() ? value : std::strtod(std::string(text).c_str(), nullptr);  // Zero or infinity.
}

}  // namespace paceline::data
