#include "transport/verbs/offer.hpp"

#include <bit>
#include <sstream>

#include "base/errors.hpp"

namespace paceline::verbs {
namespace {

constexpr std::int64_t unset = -1;
// A send is at most one cell, and is never split.
constexpr std::uint32_t least_message_bytes = 1024;

// With `fabric` and `address`, these are all that the peer needs.
template <class Visit>
void each_plain_field(Endpoint& endpoint, Visit visit) {
  Port& port = endpoint.port;
  visit(port.card, port.number, port.lid, port.needs_global_header, port.mtu_bytes, port.max_message_bytes,
        endpoint.subnet.prefix_bits, endpoint.is_roce_v2, endpoint.uses_cm, endpoint.rate_gbit, endpoint.distance);
}

bool is_possible(const Port& port) {
  return std::has_single_bit(port.mtu_bytes) && port.mtu_bytes >= 256 && port.max_message_bytes >= least_message_bytes;
}

}  // namespace

std::string Endpoint::kind() const {
  if (port.fabric == Fabric::iwarp) return "iWARP";
  const std::string fabric = port.fabric == Fabric::infiniband ? "InfiniBand" : is_roce_v2 ? "RoCE v2" : "RoCE v1";
  return uses_cm ? fabric + " by rdma_cm" : fabric;
}

std::string Endpoint::name() const { return fmt::format("{} ({})", port.name(), to_string(subnet.address)); }

std::string encode(Offer offer) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << offer.turn << ' ' << offer.traffic_class.value_or(unset) << ' ' << offer.service_level.value_or(unset);
  for (Endpoint& endpoint : offer.endpoints) {
    text << ' ' << static_cast<int>(endpoint.port.fabric) << ' ' << to_string(endpoint.subnet.address);
    each_plain_field(endpoint, [&](const auto&... fields) { ((text << ' ' << fields), ...); });
  }
  return text.str();
}

Offer decode_offer(const std::string& text) {
  std::istringstream words(text);
  words.imbue(std::locale::classic());
  const auto read_setting = [&](std::int64_t most) {
    std::int64_t value = unset;
    words >> value;
    if (value < unset || value > most) words.setstate(std::ios::failbit);
    return value == unset ? std::nullopt : std::optional(value);
  };
  Offer offer;
  words >> offer.turn;
  offer.traffic_class = read_setting(255);
  offer.service_level = read_setting(15);
  while (words.good()) {
    Endpoint& endpoint = offer.endpoints.emplace_back();
    unsigned fabric = 0;
    std::string address;
    words >> fabric >> address;
    each_plain_field(endpoint, [&](auto&... fields) { (words >> ... >> fields); });
    if (fabric > static_cast<unsigned>(Fabric::iwarp) || !is_possible(endpoint.port)) words.setstate(std::ios::failbit);
    endpoint.port.fabric = static_cast<Fabric>(fabric);
    endpoint.subnet.address = parse_gid(address);
  }
  if (words.fail() || offer.endpoints.empty()) throw running_error("the peer's list of RDMA ports is malformed");
  return offer;
}

}  // namespace paceline::verbs
