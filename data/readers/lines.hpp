#pragma once

#include <memory>

#include "data/readers/stream.hpp"

struct UConverter;

namespace paceline::data {

/// The lines of a text file in UTF-8, however it was saved: see encoding_of(). They may end in LF, CR or CRLF.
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
  void read_block();
  void convert();

  Stream stream_;
  std::size_t max_line_kib_;
  std::string encoding_;  // Empty, as is the next, while all has been ASCII.
  std::shared_ptr<UConverter> converter_;
  bool has_started_ = false;
  bool is_read_ = false;
  bool has_bad_bytes_ = false;  // They follow the buffer.
  bool follows_return_ = false;
  std::string buffer_;
  std::size_t at_ = 0;
  std::size_t number_ = 0;
};

}  // namespace paceline::data
