#pragma once

#include <algorithm>
#include <span>

#include <fmt/ranges.h>

#include "base/errors.hpp"

namespace paceline {

/// The value of an enum whose `names` are in its order. Throws Error, saying `what` it is, if there is none.
template <class Enum>
[[nodiscard]] Enum value_called(std::string_view name, std::span<const std::string_view> names, std::string_view what) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end())
    throw input_error("there is no {} '{}'; choose from {}", what, name, fmt::join(names, ", "));
  return static_cast<Enum>(found - names.begin());
}

}  // namespace paceline
