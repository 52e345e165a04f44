#include "data/readers/table.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "data/readers/arrow_module.hpp"
#include "data/readers/cells.hpp"
#include "data/readers/separator.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t first_line_count = 100;
constexpr std::size_t first_line_bytes = std::size_t{4} << 20;
constexpr std::size_t listed_columns = 12;
constexpr std::size_t least_first_lines = 4;
constexpr std::size_t max_lines_in_a_row = 100;
constexpr std::size_t max_table_row_bytes = std::size_t{64} << 20;

bool is_number(const std::string& cell) { return number_in_cell(cell).has_value(); }

// As in 1,234 or 12.500.
bool could_be_thousands(std::string_view cell, std::size_t mark) {
  const std::size_t start = cell.starts_with('-') || cell.starts_with('+') ? 1 : 0;
  return mark > start && mark - start <= 3 && cell[start] != '0' && cell.size() - mark == 4 &&
         cell.find_first_of("eE") == std::string_view::npos;
}

}  // namespace

Table::Table(const Entry& entry, const KnownNames& known_names) : name_(entry.name()) {
  data::is_columnar(entry) ? open_columnar(entry, known_names) : open_text(entry, known_names);
}

void Table::open_columnar(const Entry& entry, const KnownNames& known_names) {
  const auto every = [](const std::string& /*name*/) { return true; };
  columnar_ = arrow_module(name_).open(entry, known_names.is_wanted ? known_names.is_wanted : every);
  for (const auto& name : columnar_->names()) header_.emplace_back(trimmed(name));
  width_ = header_.size();
  if (width_ == 0) throw input_error("{} has no columns", name());
  index_header();
  const auto rows = std::clamp(max_cells / width_, least_first_lines, first_line_count);
  for (Row row; first_rows_.size() < rows && parse(row);) first_rows_.push_back(row);
}

void Table::index_header() {
  for (std::size_t column = 0; column < header_.size(); ++column)
    by_folded_name_.emplace(folded(header_[column]), column);
}

void Table::open_text(const Entry& entry, const KnownNames& known_names) {
  lines_ = std::make_unique<Lines>(entry);
  std::size_t bytes = 0;
  while (first_lines_.size() < (bytes < first_line_bytes ? first_line_count : least_first_lines) &&
         lines_->next(line_)) {
    if (line_.find_first_not_of("\t;|, ") == std::string::npos) {
      if (!trimmed(line_).empty()) empty_rows_.push_back(lines_->number());
      continue;
    }
    bytes += line_.size();
    first_lines_.emplace_back(lines_->number(), line_);
  }
  choose_separator(known_names);
  for (Row row; !first_lines_.empty() && parse(row);) first_rows_.push_back(row);
  if (first_rows_.empty()) throw input_error("{} is empty", name());
  take_header(known_names);
}

void Table::choose_separator(const KnownNames& known_names) {
  constexpr std::string_view excels_hint = "sep=";
  if (!first_lines_.empty()) {
    const std::string& first = first_lines_.front().second;
    if (first.size() == excels_hint.size() + 1 && lower(first).starts_with(excels_hint)) {
      separator_ = first.back();
      return first_lines_.pop_front();
    }
    if (known_names.all.size() == 1 && folded(first) == folded(known_names.all.front())) {
      separator_ = "\t";  // It has one column, whose texts may hold spaces and commas.
      return;
    }
  }
  std::vector<std::string_view> lines;
  lines.reserve(first_lines_.size());
  for (const auto& [number, line] : first_lines_) lines.emplace_back(line);
  separator_ = find_separator(lines);
}

void Table::take_header(const KnownNames& known_names) {
  const TableStart start = find_start(first_rows_, known_names);
  const auto rows = first_rows_.begin();
  const auto after_titles = rows + static_cast<std::ptrdiff_t>(start.titles);
  titles_.assign(rows, after_titles);
  width_ = start.width;
  if (start.has_header) {
    header_ = after_titles->cells;
    if (header_.front().starts_with("# ")) header_.front().erase(0, 2);  // As NumPy writes it.
    index_header();
  }
  first_rows_.erase(rows, after_titles + (start.has_header ? 1 : 0));
}

bool Table::has_names() const {
  return !header_.empty() &&
         (std::ranges::count(header_, "0") == 0 || std::ranges::count_if(header_, is_number) * 2 < std::ssize(header_));
}

std::optional<std::size_t> Table::find(std::string_view column) const {
  const auto [first, last] = by_folded_name_.equal_range(folded(column));
  std::vector<std::size_t> found;
  for (auto each = first; each != last; ++each) found.push_back(each->second);
  const auto differs = [&](std::size_t at) { return header_[at] != column; };
  if (!std::ranges::all_of(found, differs)) std::erase_if(found, differs);
  if (found.size() > 1) throw input_error("{} has two columns called {}; rename one", name(), cited(column));
  return found.empty() ? std::nullopt : std::optional(found.front());
}

std::size_t Table::required(const std::string& name, std::string_view wanter) const {
  if (const auto column = called(name)) return *column;
  throw absent(wanter, name);
}

std::size_t Table::locate(const std::string& name, std::size_t place, std::string_view wanter) const {
  if (place < header_.size() && header_[place] == name) return place;
  if (const auto column = find(name)) return *column;
  throw absent(wanter, name);
}

std::vector<std::size_t> Table::columns_without(std::span<const std::string> ignored) const {
  std::vector<std::size_t> columns(width_);
  std::iota(columns.begin(), columns.end(), std::size_t{0});
  for (const auto& name : ignored) std::erase(columns, required(name, "data.ignore"));
  return columns;
}

std::optional<std::size_t> Table::called(const std::string& name) const {
  if (const auto column = name.empty() ? std::nullopt : find(name)) return column;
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

bool Table::next_line(std::string& line, std::size_t& number) {
  if (first_lines_.empty()) {
    const bool has_one = lines_->next(line);
    number = lines_->number();
    return has_one;
  }
  std::tie(number, line) = std::move(first_lines_.front());
  first_lines_.pop_front();
  return true;
}

bool Table::split_next_line(Row& row) {
  if (!next_line(line_, row.line)) return false;
  std::string more;
  for (std::size_t lines = 1, number = 0; !split_line(line_, separator_, row.cells); ++lines) {
    if (lines == max_lines_in_a_row || line_.size() > max_table_row_bytes || !next_line(more, number)) {
      throw fault(row, "a quote is never closed");
    }
    line_ += "\n" + more;
  }
  if (row.cells.size() > max_cells) throw fault(row, fmt::format("it has more than {} cells", max_cells));
  return true;
}

bool Table::take_columnar_row(Row& row) {
  if (!columnar_->next(row.cells)) return false;
  row.line = ++columnar_rows_;
  for (auto& cell : row.cells) {
    if (const auto text = trimmed(cell); text.size() != cell.size()) cell = std::string(text);
  }
  return true;
}

bool Table::parse(Row& row) {
  while (columnar_ ? take_columnar_row(row) : split_next_line(row)) {
    row.fields = row.cells.size();
    while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
    if (!row.cells.empty()) return true;
    if (columnar_ || !trimmed(line_).empty()) empty_rows_.push_back(row.line);
  }
  return false;
}

bool Table::next(Row& row) {
  do {
    if (!first_rows_.empty()) {
      row = std::move(first_rows_.front());
      first_rows_.pop_front();
    } else if (!parse(row)) {
      require_clear_marks();
      return false;
    }
  } while (row.cells == header_ && has_names());
  if (row.cells.size() > width_ || row.fields < width_) {
    throw fault(row, fmt::format("it has {} cells, but {} {}", row.fields < width_ ? row.fields : row.cells.size(),
                                 header_.empty() ? "the other rows have" : "the header has", width_));
  }
  row.cells.resize(width_);
  return true;
}

std::string Table::text(const Row& row, std::size_t column) const {
  std::string cell = row.cells[column];
  if (cell.empty()) throw fault(row, fmt::format("{} is empty; fill it in, or remove the row", describe(column)));
  if (cell.find(',') != std::string::npos && is_number(cell)) std::ranges::replace(cell, ',', '.');
  return cell;
}

double Table::number(const Row& row, std::size_t column) {
  const std::string& cell = row.cells[column];
  const auto value = number_in_cell(cell);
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
  const Mark& unusual = marks_[separator_ == ";" ? 0 : 1];
  if (unusual.line == 0 || unusual.is_decimal) return;
  throw fault({unusual.line}, fmt::format("{} may have decimals or thousands; save the file without marks for "
                                          "thousands, or with another number of decimals",
                                          cited(unusual.example)));
}

Error Table::fault(const Row& row, std::string_view what) const {
  return input_error("{}, row {}: {}", name(), row.line, what);
}

}  // namespace paceline::data
