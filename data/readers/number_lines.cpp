#include "data/readers/number_lines.hpp"

#include <cmath>
#include <limits>

#include "base/errors.hpp"

namespace paceline::data {

bool NumberLines::next(bool with_comments) {
  constexpr std::string_view gaps = " \t,;";
  for (words_.clear(); words_.empty();) {
    if (!lines_.next(line_)) return false;
    const auto text = std::string_view(line_).substr(0, with_comments ? line_.size() : line_.find('%'));
    for (auto start = text.find_first_not_of(gaps); start != std::string_view::npos;) {
      const auto end = text.find_first_of(gaps, start);
      words_.push_back(text.substr(start, end - start));
      start = text.find_first_not_of(gaps, end);
    }
  }
  return true;
}

void NumberLines::require_words(std::size_t count, std::string_view what) const {
  if (words_.empty()) throw input_error("{} ends where it should have {}", lines_.name(), what);
  if (words_.size() != count) throw fault(fmt::format("{} should be {}", cited(line_), what));
}

std::uint64_t NumberLines::whole(std::size_t word, std::uint64_t least, std::uint64_t most,
                                 std::string_view what) const {
  const double value = number_in(words_[word]).value_or(NAN);
  if (value >= static_cast<double>(least) && value <= static_cast<double>(most) && value == std::floor(value)) {
    return static_cast<std::uint64_t>(value);
  }
  throw fault(
      fmt::format("{} is {}, but must be a whole number from {} to {}", what, cited(words_[word]), least, most));
}

float NumberLines::finite(std::size_t word) const {
  const double value = number_in(words_[word]).value_or(NAN);
  if (std::abs(value) <= std::numeric_limits<float>::max()) return static_cast<float>(value);
  throw fault(fmt::format("{} is no finite number", cited(words_[word])));
}

Error NumberLines::fault(std::string_view what) const {
  return input_error("{}, line {}: {}", lines_.name(), lines_.number(), what);
}

}  // namespace paceline::data
