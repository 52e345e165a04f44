#include "data/readers/classes.hpp"

#include <utility>

#include <fmt/format.h>

#include "data/readers/text.hpp"

namespace paceline::data {
namespace {

// Labels below this are their own numbers even with wide gaps, since those in bytes usually are.
constexpr double small_labels = 256;

// The one spelling of a number. A code such as 007 or 2E5 has none, nor has a number that a double would round.
std::optional<std::string> as_number(std::string_view label, bool with_fractions) {
  const auto value = number_in(label);
  const bool is_padded = label.size() > 1 && label[0] == '0' && label[1] != '.';
  const bool has_exponent = label.find_first_of("eE") != std::string_view::npos;
  const bool is_code = has_exponent && label.find('.') == std::string_view::npos;
  if (!value || is_padded || is_code || !(std::abs(*value) < 1e15)) return std::nullopt;
  if (!with_fractions && !has_exponent && std::floor(*value) != *value) return std::nullopt;
  return fmt::format("{}", *value + 0.0);  // The sum turns -0 into 0.
}

std::string key_under(const Layout& layout, const std::string& label) {
  return layout.is_version_1 ? as_number(label, true).value_or(label) : class_key(label);
}

void sort_numbers(std::vector<std::string>& names) {
  const auto value = [](const std::string& name) { return number_in(name).value_or(NAN); };
  if (std::ranges::any_of(names, [&](const auto& name) { return std::isnan(value(name)); })) return;
  std::ranges::stable_sort(names, {}, value);
  const auto is_place = [&](const std::string& name) {
    return value(name) >= 0 && value(name) < std::max(small_labels, 2.0 * static_cast<double>(names.size())) &&
           name == std::to_string(std::lround(value(name)));
  };
  if (!std::ranges::all_of(names, is_place)) return;
  names.resize(static_cast<std::size_t>(value(names.back())) + 1);
  for (std::size_t place = 0; place < names.size(); ++place) names[place] = std::to_string(place);
}

}  // namespace

std::string class_key(std::string_view label) {
  const auto key = folded(label);
  return as_number(key, false).value_or(key);
}

std::vector<std::string> classes_of(const std::map<std::string, std::size_t>& labels, const Layout& layout,
                                    const std::string& origin, const LogSink& log) {
  std::map<std::string, std::pair<std::string, std::size_t>> commonest;
  bool has_warned = false;
  for (const auto& [label, count] : labels) {
    const auto key = key_under(layout, label);
    const auto [entry, is_new] = commonest.try_emplace(key, number_in(key) ? key : label, count);
    if (is_new || number_in(key)) continue;
    if (!std::exchange(has_warned, true)) {
      log(Severity::warning, fmt::format("{}: labels such as {} and {} are taken for spellings of one class", origin,
                                         cited(entry->second.first), cited(label)));
    }
    if (count > entry->second.second) entry->second = {label, count};
  }
  std::vector<std::string> names;
  names.reserve(commonest.size());
  for (const auto& [key, spelling] : commonest) names.push_back(spelling.first);
  sort_numbers(names);
  const auto twin = std::ranges::adjacent_find(
      names, [](const auto& one, const auto& next) { return number_in(one) && number_in(one) == number_in(next); });
  if (twin != names.end()) {
    log(Severity::warning, fmt::format("{}: labels such as {} and {} are equal as numbers, but count as written",
                                       origin, cited(twin[0]), cited(twin[1])));
  }
  return names;
}

std::vector<std::optional<std::uint32_t>> find_classes(std::span<const std::string> labels,
                                                       std::span<const std::string> classes, const Layout& layout) {
  std::map<std::string, std::uint32_t> places;
  for (std::uint32_t place = 0; place < classes.size(); ++place)
    places.emplace(key_under(layout, classes[place]), place);
  std::vector<std::optional<std::uint32_t>> found;
  for (const auto& label : labels) {
    const auto place = places.find(key_under(layout, label));
    found.push_back(place == places.end() ? std::nullopt : std::optional(place->second));
  }
  return found;
}

}  // namespace paceline::data
