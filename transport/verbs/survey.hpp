#pragma once

#include <paceline/rdma.hpp>

#include "transport/verbs/offer.hpp"
#include "transport/verbs/topology.hpp"

namespace paceline::verbs {

/// What a survey reads besides the cards, so that a test can make up a host.
struct Machine {
  std::filesystem::path sysfs;
  std::vector<Subnet> subnets;
  std::vector<unsigned> cpus;  ///< Those that the role may run on.
};
[[nodiscard]] Machine this_machine();

struct SurveyedPort {
  Endpoint endpoint;
  Location location;
  std::string problem;  ///< Why it cannot be used, to follow its name. Empty if it can.
};

/// The ports that the settings allow. Throws Error if there is none, or if they name one that the host lacks.
[[nodiscard]] std::vector<SurveyedPort> survey(Provider& provider, const RdmaSettings& settings,
                                               const Machine& machine);
/// Those that can be used. Never empty: it throws with each port's problem instead.
[[nodiscard]] std::vector<Endpoint> usable(const std::vector<SurveyedPort>& ports);

}  // namespace paceline::verbs
