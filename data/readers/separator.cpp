#include "data/readers/separator.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "data/readers/cells.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

// Those that are no part of a number or of a missing cell.
constexpr std::string_view separator_signs = "\t!#&*,:;<=>@^`|~";
constexpr std::size_t max_separator_bytes = 8;
constexpr std::size_t max_long_candidates = 16;

// The commonest number of cells above 1, and how many lines have it.
struct Fit {
  std::size_t lines = 0;
  std::size_t width = 1;

  friend auto operator<=>(Fit, Fit) = default;
};

Fit fit_of(std::span<const std::string_view> lines, std::string_view separator) {
  std::map<std::size_t, std::size_t> times;
  std::vector<std::string> cells;
  Fit best;
  for (const auto line : lines) {
    split_line(line, separator, cells);
    if (cells.size() > 1) best = std::max(best, {++times[cells.size()], cells.size()});
  }
  return best;
}

std::size_t numbers_under(std::span<const std::string_view> lines, std::string_view separator) {
  std::vector<std::string> cells;
  std::ptrdiff_t numbers = 0;
  for (const auto line : lines) {
    split_line(line, separator, cells);
    numbers += std::ranges::count_if(cells, [](const auto& cell) { return number_in_cell(cell).has_value(); });
  }
  return static_cast<std::size_t>(numbers);
}

bool divides_most(std::span<const std::string_view> lines, std::string_view separator) {
  std::vector<std::string> cells;
  const auto divides = [&](std::string_view line) {
    split_line(line, separator, cells);
    return std::any_of(cells.begin() + 1, cells.end(), [](const auto& cell) { return !cell.empty(); });
  };
  return 2 * std::ranges::count_if(lines, divides) >= std::ssize(lines) && (divides(lines.back()) || lines.size() > 2);
}

// A comma comes after the others, since numbers between those may hold one. But lists within a cell hold the others, so
// a later one wins if it fits more lines or gives more numbers, and is worse in neither.
char find_single_separator(std::span<const std::string_view> lines) {
  std::string_view best;
  for (const std::string_view candidate : {"\t", ";", "|", ","}) {
    if (!divides_most(lines, candidate)) continue;
    const auto merits = [&](std::string_view one) {
      return std::pair(fit_of(lines, one).lines, numbers_under(lines, one));
    };
    const auto is_better = [](auto one, auto other) { return one > other && one.second >= other.second; };
    if (best.empty() || is_better(merits(candidate), merits(best))) best = candidate;
  }
  return !best.empty() ? best.front() : divides_most(lines, " ") ? ' ' : ',';
}

std::set<std::string_view> runs_of_signs(std::string_view line) {
  std::set<std::string_view> runs;
  for (auto start = line.find_first_of(separator_signs); start < line.size() && runs.size() < max_long_candidates;) {
    const auto end = std::min(line.find_first_not_of(separator_signs, start), line.size());
    if (end - start > 1 && end - start <= max_separator_bytes) runs.insert(line.substr(start, end - start));
    start = line.find_first_of(separator_signs, end);
  }
  return runs;
}

}  // namespace

// It reuses the cells' memory.
bool split_line(std::string_view line, std::string_view separator, std::vector<std::string>& cells) {
  std::size_t count = 0;
  bool is_closed = true;
  for (std::size_t at = 0; at <= line.size() && is_closed && count <= max_cells; at += separator.size()) {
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
    while (at < line.size() &&
           (line[at] != separator.front() || (separator.size() > 1 && !line.substr(at).starts_with(separator))))
      ++at;
    cell += line.substr(start, at - start);
    if (const auto core = trimmed(cell); core.size() < cell.size()) cell = std::string(core);
  }
  cells.resize(count);
  return is_closed;
}

std::string find_separator(std::span<const std::string_view> lines) {
  if (lines.empty()) return ",";
  const char single = find_single_separator(lines);
  std::string best(1, single);
  const auto runs = runs_of_signs(lines[lines.size() / 2]);
  const Fit single_fit = runs.empty() ? Fit() : fit_of(lines, best);
  Fit best_fit = single_fit;
  for (const auto run : runs) {
    const Fit fit = fit_of(lines, run);
    // As in `||`, it may hold the single one, which must then occur nowhere else. `,,` is only an empty cell.
    const auto within = static_cast<std::size_t>(std::ranges::count(run, single));
    if (within > 0 && (single == ',' || single == '\t') && within == run.size()) continue;
    const bool explains_single = fit.lines >= single_fit.lines && (fit.width - 1) * within + 1 == single_fit.width;
    const bool fits_better = best == " " ? fit.lines >= best_fit.lines : fit > best_fit;  // Spaces may only pad it.
    if (2 * fit.lines <= lines.size() || !(within > 0 ? explains_single : fits_better)) continue;
    best = run;
    best_fit = fit;
  }
  return best;
}

}  // namespace paceline::data
