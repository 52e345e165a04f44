#include "app/rdma_doctor.hpp"

#include <set>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "transport/verbs/cards.hpp"
#include "transport/verbs/pairing.hpp"

namespace paceline::app {
namespace {

std::string describe(const verbs::SurveyedPort& surveyed) {
  const auto& [endpoint, location, problem] = surveyed;
  std::vector facts{endpoint.kind(), fmt::format("{} Gbit/s", endpoint.rate_gbit),
                    fmt::format("MTU {}", endpoint.port.mtu_bytes)};
  if (endpoint.port.fabric == verbs::Fabric::infiniband) facts.push_back(fmt::format("LID {}", endpoint.port.lid));
  const auto address = verbs::to_string(endpoint.subnet.address);
  facts.push_back(endpoint.uses_cm ? address : fmt::format("GID {} ({})", endpoint.gid_index, address));
  facts.push_back(location.numa_node < 0 ? "no NUMA node" : fmt::format("NUMA node {}", location.numa_node));
  if (!location.pci_path.empty()) facts.push_back("PCI " + location.pci_path.back());
  return fmt::to_string(fmt::join(facts, ", "));
}

std::string check_forks(verbs::ForkSafety safety) {
  if (safety == verbs::ForkSafety::none) throw input_error("{}", verbs::unsafe_fork_warning);
  return safety == verbs::ForkSafety::kernel ? "the kernel copies pinned pages"
                                             : "libibverbs keeps registered memory from a child";
}

std::string check_choice(const std::vector<verbs::SurveyedPort>& ports) {
  verbs::Offer offer{usable(ports)};
  std::set<std::string> taken;
  for (; offer.turn < offer.endpoints.size(); ++offer.turn) {
    taken.insert(offer.endpoints[rank_pairs(offer, offer).front().connecting].port.name());
  }
  const auto advice =
      fmt::format("; a table uses them all if shards times shard_threads is a multiple of {}", taken.size());
  return fmt::format("to a host like this one, a process with no GPU takes {}{}", fmt::join(taken, ", "),
                     taken.size() > 1 ? advice : "");
}

}  // namespace

std::vector<RdmaCheck> rdma_checks(const RdmaSettings& settings,
                                   const std::function<void(const RdmaSettings&)>& trial) {
  std::unique_ptr<verbs::Provider> provider;
  std::vector<verbs::SurveyedPort> ports;
  try {
    provider = verbs::load_provider(settings);
    ports = survey(*provider, settings, verbs::this_machine());
  } catch (const Error&) {  // The transport's own line says why.
    return {};
  }
  std::vector<RdmaCheck> checks;
  for (const auto& port : ports) {
    RdmaSettings alone = settings;
    alone.cards = port.endpoint.port.name();
    checks.push_back({alone.cards, [=] {
                        if (!port.problem.empty()) throw input_error("it {}", port.problem);
                        try {
                          trial(alone);
                        } catch (const Error& error) {
                          throw running_error("{}; {}", describe(port), error.what());
                        }
                        return describe(port);
                      }});
  }
  checks.push_back({"fork", [safety = provider->fork_safety()] { return check_forks(safety); }});
  checks.push_back({"choice", [ports] { return check_choice(ports); }});
  return checks;
}

}  // namespace paceline::app
