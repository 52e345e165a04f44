#pragma once

#include <boost/unordered/unordered_flat_map.hpp>

#include "data/readers/survey.hpp"
#include "data/readers/table.hpp"

namespace paceline::data {

/// A table's rows as samples, by a layout that is known. Columns go by their names where both sides have some, and
/// otherwise by their places. Methods throw Error, naming the file and the row.
class TableSamples {
 public:
  /// It borrows `wishes` and `log`. The layout's offsets are the caller's to take off.
  TableSamples(const Entry& file, const Wishes& wishes, Target target, const LogSink& log);

  /// Returns false after the last. If labels are needed, it skips the rows that have none.
  bool next();
  [[nodiscard]] std::span<const double> values() const { return values_; }
  [[nodiscard]] std::string label() const { return table_.text(row_, label_.value_or(0)); }
  [[nodiscard]] double target() { return table_.number(row_, label_.value_or(0)); }
  [[nodiscard]] std::size_t line() const { return row_.line; }
  [[nodiscard]] const Table& table() const { return table_; }

 private:
  // How often something happened, and where first.
  struct Count {
    std::size_t times = 0;
    std::string first;
  };
  struct Input {
    Column column;                                                   // With its place in this table.
    boost::unordered_flat_map<std::string, std::size_t> categories;  // By key.
  };

  void place_by_name();
  void place_by_order(const Entry& file);
  void review_other_columns() const;
  void encode(const Input& input, std::span<double> values);
  void count(Count& count, std::size_t column) const;
  void report() const;

  const Wishes& wishes_;
  const LogSink& log_;
  Table table_;
  std::vector<Input> inputs_;
  std::optional<std::size_t> label_;
  Row row_;
  std::size_t first_line_ = 0;
  std::size_t last_line_ = 0;
  std::vector<double> values_;
  Count unlabelled_;
  Count unseen_;
  Count unmarked_;
};

}  // namespace paceline::data
