#pragma once

#include <deque>
#include <span>
#include <string>
#include <vector>

namespace paceline::data {

struct Row {
  std::size_t line = 0;
  std::vector<std::string> cells;  ///< Unquoted and trimmed, without the empty ones at the end.
  std::size_t fields = 0;          ///< With those.
};

/// How a table starts: with some titles, and then perhaps a header.
struct Start {
  std::size_t titles = 0;
  bool has_header = false;
  std::size_t width = 0;
};

/// From its first rows, none of which is empty.
[[nodiscard]] Start find_start(const std::deque<Row>& rows, std::span<const std::string> known_names);

}  // namespace paceline::data
