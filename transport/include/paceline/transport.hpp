#pragma once

#include <cstdint>
#include <string_view>

namespace paceline {

/// How tensors travel between a worker and a shard.
enum class Transport : std::uint8_t {
  automatic,  ///< For each pair of peers, the first of shm, rdma and tcp that works. A named one never falls back.
  rdma,
  shm,
  tcp,
};

/// "auto", "rdma", "shm" or "tcp".
[[nodiscard]] std::string_view to_string(Transport transport);

}  // namespace paceline
