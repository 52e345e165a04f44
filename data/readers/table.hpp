#pragma once

#include <array>
#include <deque>
#include <map>

#include <paceline/error.hpp>
#include <paceline/log.hpp>

#include "data/readers/columnar.hpp"
#include "data/readers/header.hpp"
#include "data/readers/lines.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {

/// A CSV or TSV file as people save it. It finds the separator, any titles and the header in the first rows, and skips
/// empty rows and repeats of the header. A Parquet or Arrow file has the cells that it would have as CSV. Methods throw
/// Error, naming the file and the row.
class Table {
 public:
  Table(const Entry& entry, const KnownNames& known_names);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_columnar() const { return columnar_ != nullptr; }
  /// The rows above the header, or above the data.
  [[nodiscard]] const std::vector<Row>& titles() const { return titles_; }
  /// Empty if there is none.
  [[nodiscard]] const std::vector<std::string>& header() const { return header_; }
  [[nodiscard]] std::size_t width() const { return width_; }
  /// Whether it has a header that is more than the numbers that pandas gives columns.
  [[nodiscard]] bool has_names() const;
  /// Empty if there is no header.
  [[nodiscard]] std::string name_of(std::size_t column) const { return header_.empty() ? "" : header_[column]; }
  /// The column of that name, or else of one that folds alike. Throws if there are two.
  [[nodiscard]] std::optional<std::size_t> find(std::string_view column) const;
  /// The same, or by its number from 1.
  [[nodiscard]] std::optional<std::size_t> called(const std::string& name) const;
  /// called(), for a column that `wanter` names.
  [[nodiscard]] std::size_t required(const std::string& name, std::string_view wanter) const;
  /// find(), for a column that `wanter` has at `place`. Equal names are no matter while it is there.
  [[nodiscard]] std::size_t locate(const std::string& name, std::size_t place, std::string_view wanter) const;
  /// All but those that data.ignore names.
  [[nodiscard]] std::vector<std::size_t> columns_without(std::span<const std::string> ignored) const;
  [[nodiscard]] std::string describe(std::size_t column) const;
  /// Whether its name is one that programs give the rows' numbers.
  [[nodiscard]] bool numbers_rows(std::size_t column) const;
  [[nodiscard]] std::string note_on_numbers(std::size_t column) const;
  [[nodiscard]] std::vector<std::string> notes_on_titles() const;

  /// The lines so far that have separators and nothing else.
  [[nodiscard]] const std::vector<std::size_t>& empty_rows() const { return empty_rows_; }
  /// Up to 100, until next() is called.
  [[nodiscard]] const std::deque<Row>& first_rows() const { return first_rows_; }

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

  [[nodiscard]] Error absent(std::string_view wanter, std::string_view column) const;
  void open_text(const Entry& entry, const KnownNames& known_names);
  void open_columnar(const Entry& entry, const KnownNames& known_names);
  void index_header();
  void choose_separator(const KnownNames& known_names);
  void take_header(const KnownNames& known_names);
  bool next_line(std::string& line, std::size_t& number);
  bool split_next_line(Row& row);
  bool take_columnar_row(Row& row);
  bool parse(Row& row);
  void require_clear_marks() const;

  std::string name_;
  std::unique_ptr<Lines> lines_;  // Or else the next.
  std::unique_ptr<ColumnarFile> columnar_;
  std::size_t columnar_rows_ = 0;
  std::deque<std::pair<std::size_t, std::string>> first_lines_;
  std::deque<Row> first_rows_;
  std::string line_;
  std::string separator_;
  std::vector<Row> titles_;
  std::vector<std::size_t> empty_rows_;
  std::vector<std::string> header_;
  std::multimap<std::string, std::size_t> by_folded_name_;
  std::size_t width_ = 0;
  std::array<Mark, 2> marks_;
};

}  // namespace paceline::data
