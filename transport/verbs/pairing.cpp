#include "transport/verbs/pairing.hpp"

#include <algorithm>
#include <map>
#include <tuple>

#include <fmt/ranges.h>

#include "base/errors.hpp"

namespace paceline::verbs {
namespace {

// With all its retries, a link fails after 8.6 s, which is within the silence timeout.
constexpr std::int64_t default_ack_timeout = 18;
constexpr std::int64_t default_retry_count = 7;
constexpr int link_local_doubt = 2;

bool share_subnet(const Endpoint& one, const Endpoint& other) {
  return one.subnet.holds(other.subnet.address) && other.subnet.holds(one.subnet.address);
}

// IP may be routed, which only a trial can show. Another subnet of InfiniBand needs a path from the subnet manager.
bool may_reach(const Endpoint& one, const Endpoint& other) {
  if (one.kind() != other.kind() || scope_of(one.subnet.address) != scope_of(other.subnet.address)) return false;
  return one.port.fabric != Fabric::infiniband || one.uses_cm || share_subnet(one, other);
}

// Every Ethernet port has a link-local address, cabled to the peer or not. Smaller is surer.
int doubt_of(const Endpoint& one, const Endpoint& other) {
  if (one.port.fabric != Fabric::infiniband && scope_of(one.subnet.address) == Scope::link_local)
    return link_local_doubt;
  return share_subnet(one, other) ? 0 : 1;
}

std::string listed(const Offer& offer) {
  std::vector<std::string> names;
  names.reserve(offer.endpoints.size());
  for (const Endpoint& endpoint : offer.endpoints) names.push_back(endpoint.name() + " on " + endpoint.kind());
  return fmt::to_string(fmt::join(names, ", "));
}

// Successive turns go through the ports of both sides.
void rotate(std::vector<Pair>& equals, std::uint32_t turn) {
  std::map<std::size_t, std::vector<Pair>> by_port;
  for (const Pair& pair : equals) by_port[pair.connecting].push_back(pair);
  const auto& choices = std::next(by_port.begin(), static_cast<std::ptrdiff_t>(turn % by_port.size()))->second;
  std::ranges::rotate(equals, std::ranges::find(equals, choices[turn % choices.size()]));
}

// Few pairs are tried, so the next ones must not share the first one's fault: rails that are apart, or one bad port.
void spread_retries(std::vector<Pair>& pairs, bool has_rails) {
  auto next = pairs.begin() + 1;
  const auto bring_forward = [&](const auto& suits) {
    const auto found = std::find_if(next, pairs.end(), suits);
    if (found != pairs.end()) std::rotate(next++, found, found + 1);
  };
  const auto is_on_a_rail = [](const Pair& pair) { return pair.connecting == pair.listening; };
  if (has_rails && !is_on_a_rail(pairs.front())) bring_forward(is_on_a_rail);
  bring_forward([&](const Pair& pair) {
    return std::none_of(pairs.begin(), next, [&](const Pair& tried) {
      return tried.connecting == pair.connecting || tried.listening == pair.listening;
    });
  });
}

}  // namespace

std::vector<Pair> rank_pairs(const Offer& connecting, const Offer& listening) {
  const auto& ours = connecting.endpoints;
  const auto& theirs = listening.endpoints;
  const auto rate_of = [&](const Pair& pair) {
    return std::min(ours[pair.connecting].rate_gbit, theirs[pair.listening].rate_gbit);
  };
  std::vector<Pair> pairs;
  for (std::size_t one = 0; one < ours.size(); ++one) {
    for (std::size_t other = 0; other < theirs.size(); ++other) {
      if (may_reach(ours[one], theirs[other])) pairs.push_back({one, other});
    }
  }
  if (pairs.empty()) {
    throw input_error("no two RDMA ports can reach each other; one side has {}, and the other {}", listed(connecting),
                      listed(listening));
  }
  const auto merit_of = [&](const Pair& pair) {
    return std::pair(doubt_of(ours[pair.connecting], theirs[pair.listening]) < link_local_doubt, rate_of(pair));
  };
  const auto best_rate = rate_of(std::ranges::max(pairs, {}, merit_of));
  const auto cost_of = [&](const Pair& pair) {
    const Endpoint& one = ours[pair.connecting];
    const Endpoint& other = theirs[pair.listening];
    const bool is_slow = 2 * rate_of(pair) < best_rate;  // As a card for management is, however near.
    // Hosts that are built alike are cabled alike, and may reach each other only card by card.
    const bool crosses_rails = ours.size() == theirs.size() && pair.connecting != pair.listening;
    return std::tuple(is_slow, doubt_of(one, other), one.distance, other.distance, -rate_of(pair), crosses_rails);
  };
  std::map<decltype(cost_of({})), std::vector<Pair>> by_cost;
  for (const Pair& pair : pairs) by_cost[cost_of(pair)].push_back(pair);
  pairs.clear();
  for (auto& [cost, equals] : by_cost) {
    rotate(equals, connecting.turn);
    pairs.insert(pairs.end(), equals.begin(), equals.end());
  }
  spread_retries(pairs, ours.size() == theirs.size());
  return pairs;
}

Path path_between(const Endpoint& ours, const Endpoint& theirs, const RdmaSettings& settings,
                  const Offer& their_offer) {
  const auto traffic_class = settings.traffic_class ? settings.traffic_class : their_offer.traffic_class;
  const auto service_level = settings.service_level ? settings.service_level : their_offer.service_level;
  Path path{.port = ours.port,
            .gid_index = static_cast<std::uint8_t>(ours.gid_index),
            .peer_gid = theirs.subnet.address,
            .peer_lid = static_cast<std::uint16_t>(theirs.port.lid),
            .service_level = static_cast<std::uint8_t>(service_level.value_or(0)),
            .pkey_index = static_cast<std::uint16_t>(settings.pkey_index.value_or(0)),
            .ack_timeout = static_cast<std::uint8_t>(settings.ack_timeout.value_or(default_ack_timeout)),
            .retry_count = static_cast<std::uint8_t>(settings.retry_count.value_or(default_retry_count))};
  if (traffic_class) path.traffic_class = static_cast<std::uint8_t>(*traffic_class);
  path.port.mtu_bytes = std::min(ours.port.mtu_bytes, theirs.port.mtu_bytes);
  path.port.max_message_bytes = std::min(ours.port.max_message_bytes, theirs.port.max_message_bytes);
  // The traffic class is a field of the global header.
  path.port.needs_global_header |= theirs.port.needs_global_header || ours.port.fabric == Fabric::roce || traffic_class;
  if (!ours.uses_cm) return path;
  if (service_level || settings.pkey_index || settings.gid_index) {
    throw input_error(
        "rdma_cm takes the service level, the partition and the GID from the route, so leave those unset");
  }
  path.address = to_string(ours.subnet.address);
  path.peer_address = to_string(theirs.subnet.address);
  return path;
}

}  // namespace paceline::verbs
