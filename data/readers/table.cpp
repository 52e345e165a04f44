#include "data/readers/table.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include <fmt/ranges.h>

#include "base/errors.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t first_line_count = 100;
constexpr std::size_t first_line_bytes = std::size_t{4} << 20;
constexpr std::size_t listed_columns = 12;
constexpr std::size_t least_first_lines = 4;
constexpr std::size_t max_cells = std::size_t{1} << 21;
constexpr std::size_t max_lines_in_a_row = 100;
constexpr std::size_t max_table_row_bytes = std::size_t{64} << 20;
// A comma comes after the others, since numbers between those may hold one.
constexpr std::string_view separators = "\t;|, ";

// Returns false if a quote is left open. It reuses the cells' memory.
bool split(std::string_view line, char separator, std::vector<std::string>& cells) {
  std::size_t count = 0;
  bool is_closed = true;
  for (std::size_t at = 0; at < line.size() && is_closed && count <= max_cells; ++at) {
    while (at < line.size() && line[at] == ' ') ++at;
    if (count == cells.size()) cells.emplace_back();
    std::string& cell = cells[count++];
    cell.clear();
    for (const auto start = at; at < line.size() && line[at] == '"' && is_closed;) {
      if (at > start) cell += '"';  // Two in a row stand for one.
      const auto end = std::min(line.find('"', at + 1), line.size());
      cell += line.substr(at + 1, end - at - 1);
      is_closed = end < line.size();
      at = std::min(end + 1, line.size());
    }
    const auto start = at;
    while (at < line.size() && line[at] != separator) ++at;
    cell += line.substr(start, at - start);
    if (const auto core = trimmed(cell); core.size() < cell.size()) cell = std::string(core);
  }
  while (count > 0 && cells[count - 1].empty()) --count;
  cells.resize(count);
  return is_closed;
}

std::optional<double> with_either_mark(const std::string& cell) {
  if (const auto value = number_in(cell)) return value;
  std::string changed = lower(cell);
  if (changed == "true" || changed == "false") return changed == "true" ? 1 : 0;
  std::ranges::replace(changed, ',', '.');
  return number_in(changed);
}

bool is_number(const std::string& cell) { return with_either_mark(cell).has_value(); }

// As in 1,234 or 12.500.
bool could_be_thousands(std::string_view cell, std::size_t mark) {
  const std::size_t start = cell.starts_with('-') || cell.starts_with('+') ? 1 : 0;
  return mark > start && mark - start <= 3 && cell[start] != '0' && cell.size() - mark == 4 &&
         cell.find_first_of("eE") == std::string_view::npos;
}

std::size_t filled(const Row& row) { return row.cells.size() - std::ranges::count(row.cells, std::string()); }

// The names that pandas gives columns that have none: 0, 1, 2.
bool counts_up(const Row& row) {
  std::size_t next = 0;
  for (const auto& cell : row.cells) {
    if (is_number(cell) && cell != std::to_string(next++)) return false;
  }
  return next >= 3;
}

}  // namespace

Table::Table(const Entry& entry, std::span<const std::string> known_names) : lines_(entry) {
  std::size_t bytes = 0;
  while (first_lines_.size() < (bytes < first_line_bytes ? first_line_count : least_first_lines) &&
         lines_.next(line_)) {
    if (line_.find_first_not_of(separators) == std::string::npos) continue;
    bytes += line_.size();
    first_lines_.emplace_back(lines_.number(), line_);
  }
  choose_separator();
  for (Row row; !first_lines_.empty() && parse(row);) first_rows_.push_back(row);
  if (first_rows_.empty()) throw input_error("{} is empty", name());
  find_header(known_names);
}

void Table::choose_separator() {
  if (first_lines_.empty()) return;
  if (const auto first = lower(first_lines_.front().second); first.starts_with("sep=") && first.size() == 5) {
    separator_ = first.back();  // Excel's hint.
    first_lines_.pop_front();
    return;
  }
  std::vector<std::string> cells;
  for (const char candidate : separators) {
    const auto divides = [&](const auto& line) { return split(line.second, candidate, cells), cells.size() > 1; };
    if (2 * std::ranges::count_if(first_lines_, divides) <= std::ssize(first_lines_) - 1) continue;
    if (!divides(first_lines_.back()) && first_lines_.size() <= 2) continue;
    separator_ = candidate;
    return;
  }
}

void Table::find_header(std::span<const std::string> known_names) {
  std::map<std::size_t, std::size_t> times;
  for (const Row& row : first_rows_) {
    if (++times[row.cells.size()] >= times[width_]) width_ = row.cells.size();
  }
  std::vector<std::size_t> numeric;
  for (std::size_t column = 0; column < width_; ++column) {
    if (holds_numbers(column)) numeric.push_back(column);
  }
  const auto is_data = [&](const Row& row) {
    const auto numbers = std::ranges::count_if(
        numeric, [&](std::size_t column) { return column < row.cells.size() && is_number(row.cells[column]); });
    const auto& opening = *std::ranges::find_if_not(row.cells, &std::string::empty);
    return is_number(opening) || (2 * filled(row) > width_ && 2 * numbers >= std::ssize(numeric));
  };
  const auto rows = first_rows_.begin();
  const auto data = std::ranges::find_if(first_rows_, is_data);
  // A class may be called "target", but then more rows say so.
  const auto is_header = [&](const Row& row) {
    bool is_named = counts_up(row);
    for (std::size_t column = 0; column < row.cells.size(); ++column) {
      const std::string& cell = row.cells[column];
      if (cell.empty() || is_number(cell)) continue;
      is_named = is_named || std::ranges::count(known_names, lower(cell)) > 0;
      const auto repeats = [&](const Row& other) {
        return &other != &row && column < other.cells.size() && other.cells[column] == cell;
      };
      if (data != first_rows_.end() && &row == &*data && std::ranges::any_of(first_rows_, repeats)) return false;
    }
    return is_named && 2 * row.cells.size() > width_;
  };
  const auto searched = data == first_rows_.end() ? data : data + 1;
  auto header = std::find_if(rows, searched, is_header);
  bool has_header = header != searched;
  if (!has_header && data != rows) {
    header = std::ranges::max_element(rows, data, {}, filled);
    has_header = header->cells.size() >= std::max(std::min<std::size_t>(width_, 2), width_ - 1);
  }
  titles_.assign(rows, has_header ? header : data);
  if (has_header) {
    for (const auto& cell : header->cells) header_.push_back(as_utf8(cell));
    if (header_.front().starts_with("# ")) header_.front().erase(0, 2);  // As NumPy writes it.
    width_ = header_.size();
  }
  first_rows_.erase(rows, has_header ? header + 1 : data);
}

std::optional<std::size_t> Table::find(std::string_view column) const {
  const auto matches = [wanted = lower(column)](const std::string& cell) {
    return cell.size() == wanted.size() && lower(cell) == wanted;
  };
  const auto found = std::ranges::find_if(header_, matches);
  if (found == header_.end()) return std::nullopt;
  if (std::any_of(found + 1, header_.end(), matches)) {
    throw input_error("{} has two columns called {}; rename one", name(), cited(column));
  }
  return found - header_.begin();
}

std::optional<std::size_t> Table::called(const std::string& name) const {
  if (const auto column = find(name)) return column;
  const double number = number_in(name).value_or(0);
  if (!(number >= 1 && number <= static_cast<double>(width_)) || number != std::floor(number)) return {};
  return static_cast<std::size_t>(number) - 1;
}

Error Table::absent(std::string_view wanter, std::string_view column) const {
  const auto shown = std::span(header_).first(std::min(header_.size(), listed_columns));
  return input_error("{} has no column {}, which {} names; it has {}", name(), cited(column), wanter,
                     shown.empty()
                         ? fmt::format("no header, so give a number from 1 to {}", width_)
                         : fmt::format("{}{}", fmt::join(shown, ", "), shown.size() < width_ ? " and more" : ""));
}

bool Table::numbers_rows(std::size_t column) const {
  if (header_.empty()) return false;
  return header_[column].empty() || header_[column].starts_with("Unnamed: ") || lower(header_[column]) == "id";
}

std::string Table::note_on_numbers(std::size_t column) const {
  return fmt::format("{}: {} is taken for the rows' numbers, and left out", name(), describe(column));
}

std::vector<std::string> Table::notes_on_titles() const {
  std::vector<std::string> notes;
  notes.reserve(titles_.size());
  for (const Row& title : titles_) {
    notes.push_back(fmt::format("{}: row {}, {}, is taken for a title", name(), title.line,
                                cited(fmt::format("{}", fmt::join(title.cells, " ")))));
  }
  return notes;
}

std::string Table::describe(std::size_t column) const {
  const bool is_named = column < header_.size() && !header_[column].empty();
  return is_named ? "column " + cited(header_[column]) : fmt::format("column {}", column + 1);
}

// By the later half, where no title is.
bool Table::holds_numbers(std::size_t column) const {
  std::ptrdiff_t lead = 0;
  for (auto at = first_rows_.size() / 2; at < first_rows_.size(); ++at) {
    const auto& cells = first_rows_[at].cells;
    if (column < cells.size() && !cells[column].empty()) lead += is_number(cells[column]) ? 1 : -1;
  }
  return lead >= 0;
}

bool Table::holds_whole_numbers(std::size_t column) const {
  return std::ranges::all_of(first_rows_, [&](const Row& row) {
    const auto value = column < row.cells.size() ? with_either_mark(row.cells[column]) : std::nullopt;
    return !value || std::floor(*value) == *value;
  });
}

bool Table::next_line(std::string& line, std::size_t& number) {
  if (first_lines_.empty()) {
    const bool has_one = lines_.next(line);
    number = lines_.number();
    return has_one;
  }
  std::tie(number, line) = std::move(first_lines_.front());
  first_lines_.pop_front();
  return true;
}

bool Table::parse(Row& row) {
  while (next_line(line_, row.line)) {
    std::string more;
    for (std::size_t lines = 1, number = 0; !split(line_, separator_, row.cells); ++lines) {
      if (lines == max_lines_in_a_row || line_.size() > max_table_row_bytes || !next_line(more, number)) {
        throw fault(row, "a quote is never closed");
      }
      line_ += "\n" + more;
    }
    if (row.cells.size() > max_cells) throw fault(row, fmt::format("it has more than {} cells", max_cells));
    if (!row.cells.empty()) return true;
  }
  return false;
}

bool Table::next(Row& row) {
  if (!first_rows_.empty()) {
    row = std::move(first_rows_.front());
    first_rows_.pop_front();
  } else if (!parse(row)) {
    require_clear_marks();
    return false;
  }
  if (row.cells.size() > width_) {
    throw fault(row, fmt::format("it has {} cells, but {} {}", row.cells.size(),
                                 header_.empty() ? "the other rows have" : "the header has", width_));
  }
  row.cells.resize(width_);
  return true;
}

std::string Table::text(const Row& row, std::size_t column) const {
  std::string cell = row.cells[column];
  if (cell.empty()) {
    const auto last = std::ranges::find_if_not(row.cells.rbegin(), row.cells.rend(), &std::string::empty);
    const auto size = static_cast<std::size_t>(row.cells.rend() - last);
    throw fault(row, fmt::format("{} is empty{}; fill it in, or remove the row", describe(column),
                                 size <= column ? fmt::format(", and the row has {} of {} cells", size, width_) : ""));
  }
  if (cell.find(',') != std::string::npos && is_number(cell)) std::ranges::replace(cell, ',', '.');
  return cell;
}

double Table::number(const Row& row, std::size_t column) {
  const std::string& cell = row.cells[column];
  const auto value = with_either_mark(cell);
  if (!value) {
    throw fault(row, fmt::format("{} holds {}, which is no number; correct it, or name the column in data.ignore",
                                 describe(column), cited(text(row, column))));
  }
  if (!(std::abs(*value) <= std::numeric_limits<float>::max())) {
    throw fault(row, fmt::format("{} holds {}, which is not finite as a float; correct it, or remove the row",
                                 describe(column), cited(cell)));
  }
  const auto at = std::ranges::find_if(cell, [](char letter) { return letter == '.' || letter == ','; });
  if (at == cell.end()) return *value;
  Mark& mark = marks_[*at == ',' ? 1 : 0];
  if (const Mark& other = marks_[*at == ',' ? 0 : 1]; other.line > 0) {
    throw fault(row, fmt::format("{} holds {}, but row {} has {}; use one decimal mark, and none for thousands",
                                 describe(column), cited(cell), other.line, cited(other.example)));
  }
  if (mark.line == 0) mark = {row.line, cell};
  mark.is_decimal = mark.is_decimal || !could_be_thousands(cell, static_cast<std::size_t>(at - cell.begin()));
  return *value;
}

// Where semicolons divide the cells, a comma is the usual decimal mark, and elsewhere a point.
void Table::require_clear_marks() const {
  const Mark& unusual = marks_[separator_ == ';' ? 0 : 1];
  if (unusual.line == 0 || unusual.is_decimal) return;
  throw fault({unusual.line}, fmt::format("{} may have decimals or thousands; save the file without marks for "
                                          "thousands, or with another number of decimals",
                                          cited(unusual.example)));
}

Error Table::fault(const Row& row, std::string_view what) const {
  return input_error("{}, row {}: {}", name(), row.line, what);
}

std::vector<std::size_t> usable_columns(const Table& table, std::span<const std::string> ignored, const LogSink& log) {
  for (const auto& note : table.notes_on_titles()) log(Severity::info, note);
  std::vector<bool> is_ignored(table.width());
  for (const auto& name : ignored) {
    const auto column = table.called(name);
    if (!column) throw table.absent("data.ignore", name);
    is_ignored[*column] = true;
  }
  std::vector<std::size_t> columns;
  for (std::size_t column = 0; column < table.width(); ++column) {
    if (is_ignored[column]) continue;
    table.numbers_rows(column) ? log(Severity::info, table.note_on_numbers(column)) : columns.push_back(column);
  }
  return columns;
}

}  // namespace paceline::data
