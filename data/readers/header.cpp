#include "data/readers/header.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <string_view>

#include "data/readers/cells.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

// With fewer rows, a first one that is unlike the rest may be chance.
constexpr std::size_t least_rows_of_text = 10;

bool is_numeric(const std::string& cell) { return number_in_cell(cell).has_value(); }

std::size_t filled(const Row& row) {
  return row.cells.size() - static_cast<std::size_t>(std::ranges::count(row.cells, std::string()));
}

// The names that pandas gives columns that have none: 0, 1, 2.
bool counts_up(const Row& row) {
  std::size_t next = 0;
  for (const auto& cell : row.cells) {
    if (is_numeric(cell) && cell != std::to_string(next++)) return false;
  }
  return next >= 3;
}

// That of the rows with the commonest number of fields, whose last cells may be missing.
std::size_t width_of(const std::deque<Row>& rows) {
  std::map<std::size_t, std::size_t> times;
  std::size_t fields = 0;
  for (const Row& row : rows) {
    if (++times[row.fields] >= times[fields]) fields = row.fields;
  }
  std::size_t width = 0;
  for (const Row& row : rows) width = std::max(width, row.fields == fields ? row.cells.size() : 0);
  return width;
}

// By the later half, where no title is.
std::vector<std::size_t> numeric_columns(const std::deque<Row>& rows, std::size_t width) {
  std::vector<std::size_t> columns;
  for (std::size_t column = 0; column < width; ++column) {
    std::size_t numbers = 0;
    std::size_t texts = 0;
    for (auto at = rows.size() / 2; at < rows.size(); ++at) {
      const auto& cells = rows[at].cells;
      if (column < cells.size() && !is_missing_number(cells[column])) ++(is_numeric(cells[column]) ? numbers : texts);
    }
    if (numbers > 0 && numbers >= texts) columns.push_back(column);
  }
  return columns;
}

// Whether another row has one of its texts in the same column.
bool shares_a_text(const Row& row, const std::deque<Row>& rows) {
  return std::ranges::any_of(rows, [&](const Row& other) {
    if (&other == &row) return false;
    for (std::size_t column = 0; column < std::min(row.cells.size(), other.cells.size()); ++column) {
      const std::string& cell = row.cells[column];
      if (cell == other.cells[column] && !cell.empty() && !is_numeric(cell)) return true;
    }
    return false;
  });
}

// Whether it has a text of its own in most of the columns whose texts repeat, as the header of a table of texts has.
bool stands_out(const Row& row, const std::deque<Row>& rows, std::size_t width) {
  if (rows.size() < least_rows_of_text || 2 * row.cells.size() <= width) return false;
  std::ptrdiff_t lead = 0;
  for (std::size_t column = 0; column < row.cells.size(); ++column) {
    std::map<std::string_view, std::size_t> times;
    for (const Row& each : rows) {
      if (column < each.cells.size()) ++times[each.cells[column]];
    }
    if (2 * times.size() <= rows.size()) lead += times[row.cells[column]] == 1 ? 1 : -1;
  }
  return lead > 0;
}

bool looks_like_data(const Row& row, const std::deque<Row>& rows, std::span<const std::size_t> numeric,
                     std::size_t width) {
  std::ptrdiff_t lead = 0;
  for (const auto column : numeric) {
    if (column >= row.cells.size() || row.cells[column].empty()) continue;
    lead += is_numeric(row.cells[column]) || is_missing_number(row.cells[column]) ? 1 : -1;
  }
  return is_numeric(*std::ranges::find_if_not(row.cells, &std::string::empty)) ||
         (lead >= 0 && (2 * filled(row) > width || (row.fields >= width && shares_a_text(row, rows))));
}

bool has_all(const Row& row, std::span<const std::string> names) {
  std::set<std::string> cells;
  for (const auto& cell : row.cells) cells.insert(folded(cell));
  return !names.empty() && std::ranges::all_of(names, [&](const auto& name) { return cells.contains(folded(name)); });
}

}  // namespace

TableStart find_start(const std::deque<Row>& rows, const KnownNames& known_names) {
  const auto width = width_of(rows);
  const auto numeric = numeric_columns(rows, width);
  const auto data =
      std::ranges::find_if(rows, [&](const Row& row) { return looks_like_data(row, rows, numeric, width); });
  std::set<std::string> known;
  for (const auto& name : known_names.any) known.insert(folded(name));
  const auto is_known = [&](const std::string& cell) {
    return !cell.empty() && !is_numeric(cell) && known.contains(folded(cell));
  };
  const auto is_header = [&](const Row& row) {
    const bool may_be_data = data != rows.end() && &row == &*data;
    if (2 * row.cells.size() > width && has_all(row, known_names.all)) return true;
    if (may_be_data && numeric.empty() && stands_out(row, rows, width)) return true;
    // A class may be called "target", but then more rows say so.
    if (2 * row.cells.size() <= width || (may_be_data && shares_a_text(row, rows))) return false;
    return counts_up(row) || std::ranges::any_of(row.cells, is_known);
  };
  const auto searched = data == rows.end() ? data : data + 1;
  auto header = std::find_if(rows.begin(), searched, is_header);
  bool has_header = header != searched;
  if (!has_header && data != rows.begin()) {
    header = std::ranges::max_element(rows.begin(), data, {}, filled);
    has_header = header->cells.size() >= std::max(std::min<std::size_t>(width, 2), width - 1);
  }
  return {static_cast<std::size_t>((has_header ? header : data) - rows.begin()), has_header,
          has_header ? header->cells.size() : width};
}

}  // namespace paceline::data
