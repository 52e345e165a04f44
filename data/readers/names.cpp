#include "data/readers/names.hpp"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "data/readers/text.hpp"

namespace paceline::data {

Names::Sorted Names::sorted() const {
  std::vector<std::tuple<double, std::string_view, std::uint32_t>> order;
  order.reserve(size());
  for (const auto& [name, number] : numbers_) {
    const double value = number_in(name).value_or(NAN);
    order.emplace_back(std::isnan(value) ? HUGE_VAL : value, name, number);
  }
  std::sort(order.begin(), order.end());
  Sorted result{.places = std::vector<std::uint32_t>(size())};
  for (const auto& [value, name, number] : order) {
    result.places[number] = static_cast<std::uint32_t>(result.names.size());
    result.names.emplace_back(name);
  }
  return result;
}

}  // namespace paceline::data
