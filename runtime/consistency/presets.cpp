#include <array>

#include <fmt/format.h>
#include <paceline/plan.hpp>

#include "base/errors.hpp"

namespace paceline {

Consistency bsp() { return {.in_rounds = true, .staleness = 0}; }
Consistency ssp(std::uint32_t staleness) { return {.in_rounds = false, .staleness = staleness}; }
Consistency asp() { return {.in_rounds = false, .staleness = std::nullopt}; }
Consistency allreduce() { return {.in_rounds = true, .staleness = 0, .on_ring = true}; }

std::span<const std::string_view> mode_names() {
  static constexpr std::array<std::string_view, 4> names{"bsp", "ssp", "asp", "allreduce"};
  return names;
}

Consistency mode_preset(std::string_view mode, std::uint32_t staleness) {
  if (mode == "bsp") return bsp();
  if (mode == "ssp") return ssp(staleness);
  if (mode == "asp") return asp();
  if (mode == "allreduce") return allreduce();
  throw input_error("there is no mode '{}'; choose from {}", mode, fmt::join(mode_names(), ", "));
}

}  // namespace paceline
