#include "data/readers/ratings.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "base/errors.hpp"
#include "data/readers/cells.hpp"
#include "data/readers/names.hpp"
#include "data/readers/number_lines.hpp"
#include "data/readers/table.hpp"

namespace paceline::data {
namespace {

constexpr std::uint64_t max_ratings = std::uint64_t{1} << 30;

void review_names(const std::string& file, const std::vector<std::string>& names, const LogSink& log) {
  std::unordered_map<std::string, std::string_view> by_letters{{"total", ""}};
  if (const auto gap = std::ranges::find_if(names, is_missing); gap != names.end()) {
    log(Severity::warning,
        fmt::format("{}: {} counts as an id; if it stands for none, remove its rows", file, cited(*gap)));
  }
  for (const auto& name : names) {
    const auto [twin, is_new] = by_letters.try_emplace(folded(name), name);
    if (is_new) continue;
    return log(Severity::warning,
               twin->second.empty()
                   ? fmt::format("{}: {} counts as an id; if its row is a sum, remove it", file, cited(name))
                   : fmt::format("{}: ids such as {} and {} differ only in letter case or spacing, and count as two",
                                 file, cited(twin->second), cited(name)));
  }
}

class RatingList {
 public:
  explicit RatingList(std::string file) : file_(std::move(file)) {}

  void add(const std::string& user, const std::string& item, float value) {
    if (entries_.size() == max_ratings) throw input_error("{} has more than {} ratings", file_, max_ratings);
    entries_.push_back({users_.number(user), items_.number(item), value});
  }

  Ratings finish(const LogSink& log) {
    if (entries_.empty()) throw input_error("{} holds no ratings", file_);
    auto users = users_.sorted();
    auto items = items_.sorted();
    for (const auto* each : {&users, &items}) review_names(file_, each->names, log);
    for (Rating& entry : entries_) entry = {users.places[entry.user], items.places[entry.item], entry.value};
    std::ranges::sort(entries_, {}, [](const Rating& entry) { return std::tie(entry.user, entry.item, entry.value); });
    const auto twin =
        std::ranges::adjacent_find(entries_, {}, [](const Rating& entry) { return std::pair(entry.user, entry.item); });
    if (twin != entries_.end()) {
      log(Severity::warning, fmt::format("{}: some items are rated twice, as {} is by user {}; both ratings count",
                                         file_, cited(items.names[twin->item]), cited(users.names[twin->user])));
    }
    return {std::move(users.names), std::move(items.names), std::move(entries_)};
  }

 private:
  std::string file_;
  Names users_;
  Names items_;
  std::vector<Rating> entries_;
};

// The banner has been read.
void read_matrix_market(NumberLines& lines, RatingList& to) {
  lines.require_words(5, "%%MatrixMarket, matrix, a format, a field and a symmetry");
  const auto format = lower(lines.words()[2]);
  const auto field = lower(lines.words()[3]);
  const auto symmetry = lower(lines.words()[4]);
  const bool is_array = format == "array";
  const bool is_skew = symmetry == "skew-symmetric";
  const bool is_mirrored = is_skew || symmetry == "symmetric";
  const bool has_values = field == "real" || field == "double" || field == "integer" || field == "unsigned-integer";
  if ((!is_array && format != "coordinate") || (!is_mirrored && symmetry != "general") || !has_values) {
    throw lines.fault("only a matrix of real numbers or integers can be factorised, in the format coordinate or array");
  }
  lines.next();
  lines.require_words(is_array ? 2 : 3, is_array ? "the rows and columns" : "the rows, columns and entries");
  const auto rows = lines.whole(0, 1, max_ratings, "the count of rows");
  const auto columns = lines.whole(1, is_mirrored ? rows : 1, is_mirrored ? rows : max_ratings, "the count of columns");
  const auto add = [&](std::uint64_t row, std::uint64_t column, float value) {
    to.add(std::to_string(row), std::to_string(column), value);
    if (is_mirrored && row != column) to.add(std::to_string(column), std::to_string(row), is_skew ? -value : value);
  };
  for (auto left = is_array ? 0 : lines.whole(2, 0, max_ratings, "the count of entries"); left > 0; --left) {
    lines.next();
    lines.require_words(3, "a row, a column and a value");
    const auto row = lines.whole(0, 1, rows, "the row");
    add(row, lines.whole(1, 1, columns, "the column"), lines.finite(2));
  }
  for (std::uint64_t column = 1; is_array && column <= columns; ++column) {
    for (auto row = is_mirrored ? column + (is_skew ? 1 : 0) : 1; row <= rows; ++row) {
      lines.next();
      lines.require_words(1, "a value");
      add(row, column, lines.finite(0));
    }
  }
  if (lines.next()) throw lines.fault("there are more entries than the file's first lines say");
}

// What a column may be, the setting that names it, and the names that it is known by.
struct Meaning {
  std::string_view setting;
  const std::string& given;
  std::vector<std::string> names;
  bool is_an_id = true;
};

// Takes from `rest` the column that is called one of the names, with or without "id"; or else that ends or starts with
// one, unless another looks more like an id.
std::optional<std::size_t> take_column(const Table& table, std::vector<std::size_t>& rest, const Meaning& meaning) {
  for (const bool is_exact : {true, false}) {
    std::vector<std::size_t> found;
    std::ranges::copy_if(rest, std::back_inserter(found), [&](std::size_t column) {
      auto own = lower(table.name_of(column));
      std::erase_if(own, [](unsigned char letter) { return std::isalnum(letter) == 0; });
      return std::ranges::any_of(meaning.names, [&](const std::string& name) {
        if (is_exact) return own == name || own == name + (meaning.is_an_id ? "id" : "s");
        return meaning.is_an_id ? own.starts_with(name) : own.ends_with(name);
      });
    });
    if (found.size() > 1) {
      throw input_error("{}: {} and {} could both be the {}; name one as {}", table.name(), table.describe(found[0]),
                        table.describe(found[1]), meaning.names.front(), meaning.setting);
    }
    if (found.empty()) continue;
    const auto rival = std::ranges::find_if(rest, [&](std::size_t column) {
      return column != found.front() && lower(table.name_of(column)).ends_with("id");
    });
    if (!is_exact && meaning.is_an_id && rival != rest.end() && !lower(table.name_of(found.front())).ends_with("id"))
      return std::nullopt;
    std::erase(rest, found.front());
    return found.front();
  }
  return std::nullopt;
}

// Whether the first rows allow only user, item and rating in that order, as MovieLens has them before its times.
bool are_in_usual_order(const Table& table, std::span<const std::size_t> columns) {
  constexpr double least_time = 1000;
  constexpr double most_stars = 10;
  const auto all = [&](std::size_t column, auto holds) {
    return std::ranges::all_of(table.first_rows(), [&](const Row& row) {
      return column >= row.cells.size() || is_missing(row.cells[column]) || holds(number_in_cell(row.cells[column]));
    });
  };
  const auto is_an_id = [](std::optional<double> value) { return !value || std::floor(*value) == *value; };
  const auto is_no_rating = [](std::optional<double> value) { return !value || *value >= least_time; };
  if (!all(columns[0], is_an_id) || !all(columns[1], is_an_id)) return false;
  const auto is_small = [](std::optional<double> value) { return value && std::abs(*value) <= most_stars; };
  const bool is_surpassed = !all(columns[2], is_small) && (all(columns[0], is_small) || all(columns[1], is_small));
  if (all(columns[2], is_no_rating) || is_surpassed) return false;
  return (columns.size() == 3 || table.header().empty()) &&
         std::ranges::all_of(columns.subspan(3), [&](std::size_t column) { return all(column, is_no_rating); });
}

std::array<std::size_t, 3> choose_columns(const Table& table, const RatingColumns& wanted, const LogSink& log) {
  const std::array<Meaning, 3> meanings{{{"data.user", wanted.user, {"user", "customer"}},
                                         {"data.item", wanted.item, {"item", "movie", "product", "book", "isbn"}},
                                         {"data.label", wanted.rating, {"rating", "score", "stars", "value"}, false}}};
  auto rest = table.columns_without(wanted.ignored);
  std::array<std::optional<std::size_t>, 3> named;
  for (std::size_t at = 0; at < named.size(); ++at) {
    if (meanings[at].given.empty()) continue;
    named[at] = table.required(meanings[at].given, meanings[at].setting);
    if (std::erase(rest, named[at]) == 0)
      throw input_error("{} names a column that is ignored or has another use", meanings[at].setting);
  }
  std::erase_if(rest, [&](std::size_t column) {
    if (table.numbers_rows(column)) log(Severity::info, table.note_on_numbers(column));
    return table.numbers_rows(column);
  });
  for (const std::size_t at : {2, 0, 1}) named[at] = named[at] ? named[at] : take_column(table, rest, meanings[at]);
  const auto unnamed = static_cast<std::size_t>(std::count(named.begin(), named.end(), std::nullopt));
  if (rest.size() < unnamed) {
    throw input_error("{} has {} usable columns, but needs a user, an item and a rating", table.name(),
                      3 - unnamed + rest.size());
  }
  if (unnamed == 3 ? !are_in_usual_order(table, rest) : unnamed > 0 && rest.size() > unnamed) {
    throw input_error(
        "{}: it is not clear which columns are the user, the item and the rating; give their names, or their numbers "
        "from 1, as data.user, data.item and data.label",
        table.name());
  }
  if (std::ranges::equal(table.header(), std::array{"0", "1", "2"})) {
    log(Severity::warning,
        fmt::format("{}: the row 0, 1, 2 is taken for a header; if it is a rating, add one", table.name()));
  }
  std::array<std::size_t, 3> columns{};
  auto next = rest.begin();
  for (std::size_t at = 0; at < columns.size(); ++at) columns[at] = named[at] ? named[at].value_or(0) : *next++;
  log(Severity::info, fmt::format("{}: the user is {}, the item {} and the rating {}", table.name(),
                                  table.describe(columns[0]), table.describe(columns[1]), table.describe(columns[2])));
  return columns;
}

void read_rating_table(const Entry& file, const RatingColumns& wanted, const LogSink& log, RatingList& to) {
  Table table(file, {.any = {"user", "userid", "rating", wanted.user, wanted.item, wanted.rating}});
  for (const auto& note : table.notes_on_titles()) log(Severity::info, note);
  const auto [user, item, rating] = choose_columns(table, wanted, log);
  const auto name_in = [&](const Row& row, std::size_t column) {
    auto name = table.text(row, column);
    if (name.find('\n') == std::string::npos) return name;
    throw table.fault(row, fmt::format("{} has a line break", table.describe(column)));
  };
  std::size_t unrated = 0;
  std::size_t first_unrated = 0;
  for (Row row; table.next(row);) {
    if (is_missing_number(row.cells[rating])) {
      if (unrated++ == 0) first_unrated = row.line;
      continue;
    }
    const auto value = static_cast<float>(table.number(row, rating));
    to.add(name_in(row, user), name_in(row, item), value);
  }
  if (unrated == 0) return;
  log(Severity::warning, fmt::format("{}: rows that have no rating, and are left out: {}, from row {}", table.name(),
                                     unrated, first_unrated));
}

}  // namespace

Ratings read_ratings(const Entry& file, const RatingColumns& columns, const LogSink& log) {
  RatingList list(file.name());
  NumberLines lines(file);
  // Within the first few lines, since a title may come before it.
  for (int line = 0; line < 4 && !is_columnar(file) && lines.next(true); ++line) {
    if (!lower(lines.words().front()).ends_with("%matrixmarket")) continue;
    read_matrix_market(lines, list);
    return list.finish(log);
  }
  if (lower(file.name()).ends_with(".mtx")) throw input_error("{} does not start with %%MatrixMarket", file.name());
  read_rating_table(file, columns, log, list);
  return list.finish(log);
}

}  // namespace paceline::data
