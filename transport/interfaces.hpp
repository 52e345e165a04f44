#pragma once

#include <ifaddrs.h>

#include <memory>
#include <string>
#include <vector>

/// What this host is called, and how it can be reached.
namespace paceline {

[[nodiscard]] std::string host_name();

/// Empty if it cannot be seen.
[[nodiscard]] std::string network_namespace_of(int process);
/// Equal in two processes just if they share a loopback interface.
[[nodiscard]] std::string network_identity();

using InterfaceList = std::unique_ptr<ifaddrs, void (*)(ifaddrs*)>;
[[nodiscard]] InterfaceList list_interfaces();

/// The addresses that another host might dial, IPv4 first: of every interface that is up, or of the one named. Throws
/// Error if that one has none.
[[nodiscard]] std::vector<std::string> own_addresses(const std::string& interface = {});

/// "::" where there is IPv6, which takes IPv4 too.
[[nodiscard]] std::string every_address();

/// Whether `host` is, or resolves to, an address that no other host can dial.
[[nodiscard]] bool is_loopback(const std::string& host);

}  // namespace paceline
