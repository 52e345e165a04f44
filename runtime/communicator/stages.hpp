#pragma once

#include "runtime/communicator/request.hpp"

namespace paceline::communication {

/// The ranks of each host, if there are several hosts and each has the same number of several ranks. Otherwise empty.
using HostGrid = std::vector<std::vector<std::uint32_t>>;
/// `hosts` has a name for each rank's.
[[nodiscard]] HostGrid grid_of(const std::vector<std::string>& hosts);

/// A collective among some of the ranks. Its request counts them by their places in `ranks`.
struct Stage {
  Request request;
  std::vector<std::uint32_t> ranks;
};

/// Splits a large reduction, so that one copy of it leaves each host: the ranks of a host reduce a slice each, and then
/// those with the same slice do. Returns nothing for a request that is to run as it is. The stages may use `scratch`.
[[nodiscard]] std::vector<Stage> stages_of(const Request& request, std::uint32_t rank, const HostGrid& grid,
                                           std::vector<std::byte>& scratch);

}  // namespace paceline::communication
