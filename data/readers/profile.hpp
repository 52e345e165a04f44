#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>

#include "data/readers/layout.hpp"

namespace paceline::data {

/// What a pass over a table finds in one column, and so what kind of column it is. Its memory is bounded, but for one
/// that is named like an identifier.
class Profile {
 public:
  enum class Kind : std::uint8_t {
    empty,
    numbers,
    categories,
    identifiers,  ///< Or free text.
    doubtful,     ///< Numbers with slips or formatting, or texts with many numbers among them.
  };
  struct Cell {
    std::string text;
    std::size_t file = 0;
    std::size_t line = 0;
  };

  /// One that `is_kept` is numbers or categories, whatever it looks like.
  Profile(std::string_view name, bool is_kept);

  void add(const std::string& cell, std::size_t file, std::size_t line);

  [[nodiscard]] Kind kind() const;
  [[nodiscard]] bool has_only_numbers() const { return texts_ == 0 && numbers_ > 0; }
  [[nodiscard]] bool has_only_whole_numbers() const { return has_only_numbers() && are_whole_; }
  /// Whether it has a few whole numbers that repeat, as classes do.
  [[nodiscard]] bool has_codes() const;
  [[nodiscard]] std::size_t missing() const { return empty_ + (has_only_numbers() ? missing_if_numbers_ : 0); }
  [[nodiscard]] const Range& range() const { return range_; }
  [[nodiscard]] double mean() const { return origin_ + sum_ / static_cast<double>(numbers_); }
  [[nodiscard]] const Cell& first_text() const { return first_text_; }
  /// Those that get a value of their own, in the order in which they first came, and how many cells have another.
  [[nodiscard]] std::pair<std::vector<std::string>, std::size_t> categories() const;

 private:
  struct Tally {
    std::size_t first = 0;
    std::size_t count = 0;
  };
  struct Category : Tally {
    std::string name;
  };
  struct Code : Tally {
    double value = 0;
  };

  void add_number(double value);
  void add_category(const std::string& cell);
  [[nodiscard]] std::size_t filled() const { return numbers_ + texts_ + missing_if_numbers_; }
  [[nodiscard]] bool numbers_rows() const;

  bool is_kept_;
  std::size_t empty_ = 0;
  std::size_t missing_if_numbers_ = 0;

  std::size_t numbers_ = 0;
  Range range_;
  double origin_ = 0;  // The first.
  double sum_ = 0;     // Of the differences from that.
  bool are_whole_ = true;
  bool are_few_ = true;
  std::vector<Code> codes_;  // While they are whole and few.
  bool may_be_ids_;          // Until one repeats.
  boost::unordered_flat_set<double> ids_;

  std::size_t texts_ = 0;
  Cell first_text_;
  bool are_formatted_numbers_ = true;
  bool have_one_unit_ = true;
  boost::unordered_flat_map<std::string, Category> categories_;  // By key.
  std::size_t uncounted_ = 0;
};

}  // namespace paceline::data
