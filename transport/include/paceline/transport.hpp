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

}  // namespace paceline
