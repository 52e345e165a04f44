#include "data/readers/cells.hpp"

#include <unicode/regex.h>

#include <algorithm>
#include <cmath>

#include "data/readers/icu_status.hpp"
#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

constexpr std::size_t longest_number = 64;

bool is_among(std::string_view cell, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(words, [&](std::string_view word) {
    return std::ranges::equal(cell, word, {},
                              [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  });
}

}  // namespace

std::optional<double> number_in_cell(std::string_view cell) {
  if (const auto value = number_in(cell)) return value;
  if (is_among(cell, {"true", "false"})) return is_among(cell, {"true"}) ? 1 : 0;
  if (cell.find(',') == std::string_view::npos) return std::nullopt;
  std::string changed(cell);
  std::ranges::replace(changed, ',', '.');
  return number_in(changed);
}

bool is_missing(std::string_view cell) {
  if (cell.empty()) return true;
  if (std::isdigit(static_cast<unsigned char>(cell.back())) != 0 || cell == "Na") return false;  // That is sodium.
  return is_among(cell, {"na", "n/a", "n.a.", "<na>", "nan", "-nan", "null", "(null)", "\\n", "?", "#n/a", "#na",
                         "#value!", "#div/0!", "#num!", "#ref!", "#null!", "#name?"});
}

bool is_missing_number(std::string_view cell) {
  if (!cell.empty() && std::isdigit(static_cast<unsigned char>(cell.back())) != 0) return false;
  return is_missing(cell) ||
         is_among(cell, {"na", "none", "nil", "missing", "unknown", "undefined", "-", "--", "–", "—", ".", ".."});
}

bool is_formatted_number(std::string_view cell) {
  if (cell.size() > longest_number) return false;
  IcuStatus status;
  thread_local icu::RegexMatcher matcher(
      uR"([\s'(+\-−\p{Sc}]*(\d{1,3}(,\d\d)*([\s,.'’]\d{3})+|\d*)([.,]?\d+)?(?<=\d)[\s)%\p{Sc}]*)", 0, status);
  const auto letters = icu::UnicodeString::fromUTF8(cell);
  const bool matches = matcher.reset(letters).matches(status) != 0;
  status.require_success();
  return matches;
}

std::string category_key(std::string_view cell) {
  const auto value = number_in_cell(cell);
  const bool is_whole = value && std::abs(*value) < 1e15 && std::floor(*value) == *value;
  return is_whole ? fmt::format("{}", *value + 0.0) : folded(cell);  // The sum turns -0 into 0.
}

}  // namespace paceline::data
