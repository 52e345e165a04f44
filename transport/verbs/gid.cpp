#include "transport/verbs/gid.hpp"

#include <arpa/inet.h>
#include <net/if.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/errors.hpp"
#include "transport/interfaces.hpp"
#include "transport/verbs/topology.hpp"

namespace paceline::verbs {
namespace {

constexpr Subnet all_ipv4{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, 96};
constexpr Subnet all_link_local{{0xfe, 0x80}, 10};
constexpr std::size_t ipv4_offset = 12;
// A queue pair names its entry by one byte.
constexpr std::uint32_t max_entries = 256;

// An IPv4 address replaces only the last bytes of `start`.
Gid bytes_of(const sockaddr& address, int family, Gid start) {
  if (family == AF_INET) {
    std::memcpy(&start[ipv4_offset], &reinterpret_cast<const sockaddr_in&>(address).sin_addr, sizeof(in_addr));
  } else {
    std::memcpy(start.data(), &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr, sizeof(in6_addr));
  }
  return start;
}

}  // namespace

std::string to_string(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (all_ipv4.holds(gid)) return ::inet_ntop(AF_INET, &gid[ipv4_offset], text.data(), text.size());
  return ::inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

Gid parse_gid(const std::string& text) {
  Gid gid{};
  const auto as_ipv6 = text.find(':') == std::string::npos ? "::ffff:" + text : text;
  return ::inet_pton(AF_INET6, as_ipv6.c_str(), gid.data()) == 1 ? gid : Gid{};
}

Scope scope_of(const Gid& gid) {
  if (all_ipv4.holds(gid)) return Scope::ipv4;
  return all_link_local.holds(gid) ? Scope::link_local : Scope::ipv6;
}

bool Subnet::holds(const Gid& other) const {
  const auto [ours, theirs] = std::ranges::mismatch(address, other);
  if (ours == address.end()) return true;
  const auto equal_bits = 8 * (ours - address.begin()) + std::countl_zero(static_cast<std::uint8_t>(*ours ^ *theirs));
  return equal_bits >= prefix_bits;
}

std::vector<Subnet> own_subnets() {
  const auto list = list_interfaces();
  Gid all_ones{};
  all_ones.fill(0xff);
  std::vector<Subnet> subnets;
  for (const ifaddrs* entry = list.get(); entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr && entry->ifa_netmask != nullptr ? entry->ifa_addr->sa_family : 0;
    if ((family != AF_INET && family != AF_INET6) || (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) continue;
    Subnet& subnet = subnets.emplace_back(Subnet{bytes_of(*entry->ifa_addr, family, all_ipv4.address), 0});
    for (const auto byte : bytes_of(*entry->ifa_netmask, family, all_ones)) {
      subnet.prefix_bits += static_cast<std::uint32_t>(std::popcount(byte));
    }
  }
  return subnets;
}

// The table has holes. Some drivers hide the entries of other network namespaces, and others list them.
std::vector<GidEntry> read_gids(const std::filesystem::path& port) {
  std::vector<GidEntry> table;
  for (std::uint32_t index = 0; index < max_entries; ++index) {
    const auto name = std::to_string(index);
    const Gid gid = parse_gid(read_attribute(port / "gids" / name));
    // An unused entry of InfiniBand's has the subnet's prefix.
    if (std::ranges::count(std::span(gid).last(8), 0) == 8) continue;
    table.push_back({index, gid, read_attribute(port / "gid_attrs/types" / name) == "RoCE v2"});
  }
  return table;
}

GidEntry choose_gid(const std::vector<GidEntry>& table, std::optional<std::int64_t> index,
                    const std::vector<Subnet>& own) {
  if (table.empty()) throw input_error("has no GID");
  const auto rank = [&](const GidEntry& entry) {
    return std::tuple(!entry.is_roce_v2, std::ranges::count(own, entry.gid, &Subnet::address) == 0,
                      scope_of(entry.gid));
  };
  if (!index) return std::ranges::min(table, {}, rank);
  const auto found = std::ranges::find(table, *index, &GidEntry::index);
  if (found != table.end()) return *found;
  throw input_error("has no GID at rdma.gid_index {}, and would take {} by itself", *index,
                    std::ranges::min(table, {}, rank).index);
}

}  // namespace paceline::verbs
