#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

namespace paceline::data {

struct Row {
  std::size_t line = 0;
  std::vector<std::string> cells;  ///< Unquoted and trimmed, without the empty ones at the end.
  std::size_t fields = 0;          ///< With those.
};

/// How a table starts: with some titles, and then perhaps a header.
struct TableStart {
  std::size_t titles = 0;
  bool has_header = false;
  std::size_t width = 0;
};

/// What tells a header from data.
struct KnownNames {
  std::vector<std::string> any;  ///< A row with one of these is the header, unless it is like the rows below.
  std::vector<std::string> all;  ///< A row with all of these is the header, whatever else it is like.

  /// For a Parquet or Arrow file, whose header is known. Empty if all columns are wanted.
  std::function<bool(const std::string&)> is_wanted;
};

/// From its first rows, none of which is empty.
[[nodiscard]] TableStart find_start(const std::deque<Row>& rows, const KnownNames& known_names);

}  // namespace paceline::data
