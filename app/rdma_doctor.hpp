#pragma once

#include <functional>
#include <string>
#include <vector>

#include <paceline/rdma.hpp>

namespace paceline::app {

struct RdmaCheck {
  std::string name;
  std::function<std::string()> run;  ///< Returns what it found, or throws what is wrong.
};

/// One for each port, with a `trial` on that port alone, and then forks and the choice among the ports. None if the
/// host has no card.
[[nodiscard]] std::vector<RdmaCheck> rdma_checks(const RdmaSettings& settings,
                                                 const std::function<void(const RdmaSettings&)>& trial);

}  // namespace paceline::app
