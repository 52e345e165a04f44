#pragma once

#include <filesystem>

#include "transport/verbs/provider.hpp"

namespace paceline::verbs {

/// An IPv4 address is written as such, and is otherwise in its IPv6 form, as RoCE has it.
[[nodiscard]] std::string to_string(const Gid& gid);
/// All zeros if the text is malformed.
[[nodiscard]] Gid parse_gid(const std::string& text);

/// In the order of preference.
enum class Scope : std::uint8_t { ipv4, ipv6, link_local };
[[nodiscard]] Scope scope_of(const Gid& gid);

struct Subnet {
  Gid address{};
  std::uint32_t prefix_bits = 128;

  [[nodiscard]] bool holds(const Gid& other) const;
};

/// The addresses of this host's interfaces that are up, but for loopback.
[[nodiscard]] std::vector<Subnet> own_subnets();

struct GidEntry {
  std::uint32_t index = 0;
  Gid gid{};
  bool is_roce_v2 = false;
};

/// The entries that are in use, from a port's folder in sysfs. Old releases of libibverbs cannot tell their types.
[[nodiscard]] std::vector<GidEntry> read_gids(const std::filesystem::path& port);
/// RoCE v2, which routers pass, before v1; then one of our `own` addresses before another container's; then by
/// scope. Throws Error if there is none, or none at `index`.
[[nodiscard]] GidEntry choose_gid(const std::vector<GidEntry>& table, std::optional<std::int64_t> index,
                                  const std::vector<Subnet>& own);

}  // namespace paceline::verbs
