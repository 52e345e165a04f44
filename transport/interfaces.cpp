#include "transport/interfaces.hpp"

#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <set>

#include <fmt/ranges.h>

#include "transport/file.hpp"

namespace paceline {
namespace {

// Empty for a link-local address, which would need a scope that means nothing to a peer.
std::string numeric_host(const sockaddr* address) {
  if (address == nullptr || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return {};
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return std::string_view(text.data()).starts_with("fe80:") ? "" : text.data();
}

}  // namespace

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string network_namespace_of(int process) {
  std::error_code unknown;
  return std::filesystem::read_symlink(fmt::format("/proc/{}/ns/net", process), unknown).string();
}

std::string network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return fmt::format("{}/{}", boot.empty() ? host_name() : boot, network_namespace_of(::getpid()));
}

InterfaceList list_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw running_error("cannot list the network interfaces: {}", errno_text());
  return {first, ::freeifaddrs};
}

std::vector<std::string> own_addresses(const std::string& interface) {
  const auto list = list_interfaces();
  std::vector<std::string> addresses;
  std::set<std::string> names;
  for (const ifaddrs* entry = list.get(); entry != nullptr; entry = entry->ifa_next) {
    names.insert(entry->ifa_name);
    const bool wanted = interface.empty() ? (entry->ifa_flags & IFF_LOOPBACK) == 0 : interface == entry->ifa_name;
    const auto host = numeric_host(entry->ifa_addr);
    if (wanted && (entry->ifa_flags & IFF_UP) != 0 && !host.empty()) addresses.push_back(host);
  }
  if (!interface.empty() && !names.contains(interface)) {
    throw input_error("{} has no interface called {}; it has {}", host_name(), interface, fmt::join(names, ", "));
  }
  if (!interface.empty() && addresses.empty()) {
    throw input_error("interface {} of {} is down or has no address", interface, host_name());
  }
  std::ranges::stable_partition(addresses, [](const std::string& host) { return host.find(':') == std::string::npos; });
  return addresses;
}

std::string every_address() { return File(::socket(AF_INET6, SOCK_STREAM, 0)) ? "::" : "0.0.0.0"; }

bool is_loopback(const std::string& host) {
  addrinfo* found = nullptr;
  if (::getaddrinfo(host.c_str(), nullptr, nullptr, &found) != 0) return false;
  const auto address = numeric_host(found->ai_addr);
  ::freeaddrinfo(found);
  return address.starts_with("127.") || address == "::1";
}

}  // namespace paceline
