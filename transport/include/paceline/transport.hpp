#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace paceline {

/// How tensors travel between a worker and a shard.
enum class Transport : std::uint8_t {
  automatic,  ///< For each pair of peers, the first of shm, rdma and tcp that works. A named one never falls back.
  rdma,
  shm,
  tcp,
};

/// In that order: "auto", "rdma", "shm" and "tcp".
[[nodiscard]] std::span<const std::string_view> transport_names();
/// Throws Error if there is none.
[[nodiscard]] Transport transport_called(std::string_view name);
[[nodiscard]] std::string_view to_string(Transport transport);

/// Which links go through TLS. A link does if either end wants that.
enum class Encryption : std::uint8_t {
  automatic,  ///< TCP between hosts.
  on,         ///< All TCP. RDMA, which it cannot cover, is refused.
  off,
};

/// In that order: "auto", "on" and "off".
[[nodiscard]] std::span<const std::string_view> encryption_names();
/// Throws Error if there is none.
[[nodiscard]] Encryption encryption_called(std::string_view name);

}  // namespace paceline
