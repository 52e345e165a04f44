#pragma once

#include <array>
#include <deque>

#include <paceline/error.hpp>
#include <paceline/log.hpp>

#include "data/readers/text.hpp"

namespace paceline::data {

struct Row {
  std::size_t line = 0;
  std::vector<std::string> cells;  ///< Unquoted and trimmed, without the empty ones at the end.
};

/// A CSV or TSV file as people save it. It finds the separator, any titles and the header in the first rows, and skips
/// empty rows. Methods throw Error, naming the file and the row.
class Table {
 public:
  /// A row with one of `known_names`, which are in lower case, is the header even if the rest are numbers.
  Table(const Entry& entry, std::span<const std::string> known_names);

  [[nodiscard]] const std::string& name() const { return lines_.name(); }
  /// The rows above the header, or above the data.
  [[nodiscard]] const std::vector<Row>& titles() const { return titles_; }
  /// Empty if there is none.
  [[nodiscard]] const std::vector<std::string>& header() const { return header_; }
  [[nodiscard]] std::size_t width() const { return width_; }
  /// The column of that name, in any letter case. Throws if there are two.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view column) const;
  /// The same, or by its number from 1.
  [[nodiscard]] std::optional<std::size_t> called(const std::string& name) const;
  /// For a column that `wanter` names and the table lacks.
  [[nodiscard]] Error absent(std::string_view wanter, std::string_view column) const;
  [[nodiscard]] std::string describe(std::size_t column) const;
  /// Whether its name is one that programs give the rows' numbers.
  [[nodiscard]] bool numbers_rows(std::size_t column) const;
  [[nodiscard]] std::string note_on_numbers(std::size_t column) const;
  [[nodiscard]] std::vector<std::string> notes_on_titles() const;

  // These go by the first rows, so call them before next().
  [[nodiscard]] bool holds_numbers(std::size_t column) const;
  [[nodiscard]] bool holds_whole_numbers(std::size_t column) const;

  /// Gives the next row with width() cells, or returns false after the last.
  bool next(Row& row);
  /// A finite number, with the file's decimal mark. `true` and `false` are 1 and 0.
  [[nodiscard]] double number(const Row& row, std::size_t column);
  /// The cell, which must not be empty, with a decimal point if it is a number.
  [[nodiscard]] std::string text(const Row& row, std::size_t column) const;
  [[nodiscard]] Error fault(const Row& row, std::string_view what) const;

 private:
  // What has been seen of a point or a comma within numbers.
  struct Mark {
    std::size_t line = 0;
    std::string example;
    bool is_decimal = false;  // Some number cannot be read as thousands.
  };

  void choose_separator();
  void find_header(std::span<const std::string> known_names);
  bool next_line(std::string& line, std::size_t& number);
  bool parse(Row& row);
  void require_clear_marks() const;

  Lines lines_;
  std::deque<std::pair<std::size_t, std::string>> first_lines_;
  std::deque<Row> first_rows_;
  std::string line_;
  char separator_ = ',';
  std::vector<Row> titles_;
  std::vector<std::string> header_;
  std::size_t width_ = 0;
  std::array<Mark, 2> marks_;
};

/// Those that are neither `ignored` nor the rows' numbers. It logs what it leaves out.
[[nodiscard]] std::vector<std::size_t> usable_columns(const Table& table, std::span<const std::string> ignored,
                                                      const LogSink& log);

}  // namespace paceline::data
