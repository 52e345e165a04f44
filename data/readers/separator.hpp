#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace paceline::data {

constexpr std::size_t max_cells = std::size_t{1} << 21;

/// Gives a line's cells, unquoted and trimmed, and stops just past `max_cells`. Returns false if a quote is left open.
bool split_line(std::string_view line, std::string_view separator, std::vector<std::string>& cells);

/// From a table's first lines: a tab, a semicolon, a bar, a comma, a space, or several signs such as `::`.
[[nodiscard]] std::string find_separator(std::span<const std::string_view> lines);

}  // namespace paceline::data
