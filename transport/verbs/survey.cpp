#include "transport/verbs/survey.hpp"

#include <algorithm>
#include <sstream>

#include <fmt/ranges.h>

#include "base/errors.hpp"
#include "base/system.hpp"
#include "transport/verbs/settings.hpp"

namespace paceline::verbs {
namespace {

// InfiniBand's prefix, and that of a link-local address.
constexpr std::uint32_t gid_prefix_bits = 64;

Subnet cm_address(Provider& provider, const Port& port, std::vector<Subnet> subnets) {
  std::ranges::stable_sort(subnets, {}, [](const Subnet& subnet) { return scope_of(subnet.address); });
  for (const Subnet& subnet : subnets) {
    if (scope_of(subnet.address) != Scope::link_local && provider.has_address(port, to_string(subnet.address))) {
      return subnet;
    }
  }
  throw input_error("has no IP address, which rdma_cm needs");
}

Subnet subnet_of(const Gid& gid, const std::vector<Subnet>& subnets) {
  const auto found = std::ranges::find(subnets, gid, &Subnet::address);
  if (found != subnets.end()) return *found;
  return scope_of(gid) == Scope::ipv4 ? Subnet{gid} : Subnet{gid, gid_prefix_bits};
}

// Throws the port's problem.
void address(Endpoint& endpoint, Provider& provider, const RdmaSettings& settings, const Machine& machine) {
  const Port& port = endpoint.port;
  if (port.fabric == Fabric::datagrams_only)
    throw input_error("has no reliable connections, like all EFA and usNIC cards");
  if (port.state == "init") throw input_error("waits for a subnet manager");
  if (port.state != "active") throw input_error("is {}", port.state);
  const auto folder = machine.sysfs / "class/infiniband" / port.card / "ports" / std::to_string(port.number);
  std::istringstream(read_attribute(folder / "rate")) >> endpoint.rate_gbit;
  endpoint.uses_cm = port.fabric == Fabric::iwarp || settings.rdma_cm.value_or(false);
  if (port.fabric != Fabric::iwarp) {
    const GidEntry entry = choose_gid(read_gids(folder), settings.gid_index, machine.subnets);
    endpoint.subnet = subnet_of(entry.gid, machine.subnets);
    endpoint.gid_index = entry.index;
    endpoint.is_roce_v2 = entry.is_roce_v2;
  }
  if (endpoint.uses_cm) endpoint.subnet = cm_address(provider, port, machine.subnets);
}

std::vector<SurveyedPort> ports_of(Provider& provider, const std::string& card) {
  std::vector<SurveyedPort> ports;
  try {
    for (const Port& port : provider.ports(card)) ports.emplace_back().endpoint.port = port;
  } catch (const Error& error) {
    ports.emplace_back().endpoint.port.card = card;
    ports.back().problem = fmt::format("fails ({})", error.what());
  }
  return ports;
}

std::vector<SurveyedPort> allowed_ports(Provider& provider, const std::string& list) {
  auto cards = provider.cards();
  if (cards.empty()) {
    throw input_error("this host has no RDMA device; if it has a card, load its driver and install ibverbs-providers");
  }
  std::ranges::sort(cards);
  auto names = parse_cards(list);
  if (names.empty()) std::ranges::transform(cards, std::back_inserter(names), [](auto card) { return CardName{card}; });
  std::vector<SurveyedPort> allowed;
  for (const auto& [card, number] : names) {
    if (std::ranges::count(cards, card) == 0) {
      throw input_error("rdma.cards names {}, but this host has only {}", card, fmt::join(cards, ", "));
    }
    const auto before = allowed.size();
    for (SurveyedPort& port : ports_of(provider, card)) {
      if (number == 0 || number == port.endpoint.port.number || !port.problem.empty()) allowed.push_back(port);
    }
    if (number != 0 && allowed.size() == before) {
      throw input_error("rdma.cards names port {} of {}, which has no such port", number, card);
    }
  }
  return allowed;
}

}  // namespace

Machine this_machine() { return {"/sys", own_subnets(), allowed_cpus()}; }

std::vector<SurveyedPort> survey(Provider& provider, const RdmaSettings& settings, const Machine& machine) {
  const auto gpu = settings.near.empty() ? Location() : locate(machine.sysfs / "bus/pci/devices" / settings.near);
  auto ports = allowed_ports(provider, settings.cards);
  for (auto& [endpoint, location, problem] : ports) {
    location = locate(machine.sysfs / "class/infiniband" / endpoint.port.card / "device");
    if (!settings.all_cards.value_or(false)) endpoint.distance = distance(location, gpu, machine.cpus);
    try {
      if (problem.empty()) address(endpoint, provider, settings, machine);
    } catch (const Error& error) {
      problem = error.what();
    }
  }
  return ports;
}

std::vector<Endpoint> usable(const std::vector<SurveyedPort>& ports) {
  std::vector<Endpoint> endpoints;
  std::vector<std::string> problems;
  for (const auto& [endpoint, location, problem] : ports) {
    if (problem.empty()) {
      endpoints.push_back(endpoint);
    } else {
      problems.push_back(endpoint.port.name() + " " + problem);
    }
  }
  if (endpoints.empty()) throw input_error("no RDMA port can be used: {}", fmt::join(problems, ", and "));
  return endpoints;
}

}  // namespace paceline::verbs
