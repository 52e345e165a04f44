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

/// A table's columns, by name or by number from 1. An empty one is looked for.
struct RatingColumns {
  std::string user;
  std::string item;
  std::string rating;
  std::vector<std::string> ignored;
};

/// From a table of users, items and ratings, or from a Matrix Market file, whose rows are
/// the users. Throws Error, naming the file and the row.
[[nodiscard]] Ratings read_ratings(const Entry& file, const RatingColumns& columns, const LogSink& log);

}  // namespace paceline::data
