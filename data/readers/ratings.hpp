#pragma once

#include <paceline/log.hpp>

#include "data/readers/stream.hpp"

namespace paceline::data {

struct Rating {
  std::uint32_t user = 0;
  std::uint32_t item = 0;
  float value = 0;
};

struct Ratings {
  std::vector<std::string> users;
  std::vector<std::string> items;
  std::vector<Rating> entries;  ///< By user, and then by item.
};

/// From a table of users, items and ratings, less its `ignored` columns, or from a Matrix Market file, whose rows are
/// the users. Throws Error, naming the file and the row.
[[nodiscard]] Ratings read_ratings(const Entry& file, std::span<const std::string> ignored, const LogSink& log);

}  // namespace paceline::data
