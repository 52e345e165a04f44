#pragma once

#include <optional>
#include <string_view>

#include "data/readers/stream.hpp"

namespace paceline::data {

/// The lines of a text file, however it was saved: with a byte-order mark, as UTF-16, or with CR or CRLF.
class Lines {
 public:
  explicit Lines(const Entry& entry, std::size_t max_line_kib = std::size_t{64} << 10);

  /// Gives it without its end, or returns false after the last. Throws Error, naming the file.
  bool next(std::string& line);
  /// Of the last line, from 1.
  [[nodiscard]] std::size_t number() const { return number_; }
  [[nodiscard]] const std::string& name() const { return stream_.name(); }

 private:
  bool refill();

  Stream stream_;
  std::size_t max_line_kib_;
  const char* encoding_ = nullptr;  // Unless it is UTF-8.
  bool has_started_ = false;
  bool follows_return_ = false;
  std::string undecoded_;
  std::string buffer_;
  std::size_t at_ = 0;
  std::size_t number_ = 0;
};

/// `text` if it is UTF-8, and otherwise what it says in Windows-1252, in which spreadsheets save CSV.
[[nodiscard]] std::string as_utf8(std::string_view text);
/// Decodes as much as it can, and takes that off `bytes`.
[[nodiscard]] std::string decode(std::string_view& bytes, const char* encoding);

[[nodiscard]] std::string lower(std::string_view text);
[[nodiscard]] std::string_view trimmed(std::string_view text);
/// In quotes, and cut short, for a message.
[[nodiscard]] std::string cited(std::string_view text);
/// With a decimal point, and nothing after it. NaN and infinity are numbers.
[[nodiscard]] std::optional<double> number_in(std::string_view text);

}  // namespace paceline::data
