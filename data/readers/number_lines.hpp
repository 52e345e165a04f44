#pragma once

#include <paceline/error.hpp>

#include "data/readers/lines.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {

/// A file with a few numbers to a line, between blanks, commas or semicolons. Empty lines and comments from a % are
/// skipped. Methods throw Error, naming the file and the line.
class NumberLines {
 public:
  explicit NumberLines(const Entry& entry) : lines_(entry) {}

  /// Returns false after the last.
  bool next(bool with_comments = false);
  [[nodiscard]] const std::vector<std::string_view>& words() const { return words_; }
  /// `what` says what such a line holds.
  void require_words(std::size_t count, std::string_view what) const;
  [[nodiscard]] std::uint64_t whole(std::size_t word, std::uint64_t least, std::uint64_t most,
                                    std::string_view what) const;
  [[nodiscard]] float finite(std::size_t word) const;
  [[nodiscard]] Error fault(std::string_view what) const;

 private:
  Lines lines_;
  std::string line_;
  std::vector<std::string_view> words_;
};

}  // namespace paceline::data
