#pragma once

#include "transport/verbs/gid.hpp"

namespace paceline::verbs {

/// A port that a role can use.
struct Endpoint {
  Port port;
  Subnet subnet;  ///< Its address is the GID, or for rdma_cm an IP address.
  std::uint32_t gid_index = 0;
  bool is_roce_v2 = false;
  bool uses_cm = false;
  float rate_gbit = 0;
  std::uint32_t distance = 0;

  /// "InfiniBand", "RoCE v2 by rdma_cm" and so on.
  [[nodiscard]] std::string kind() const;
  /// "mlx5_0:1 (192.0.2.1)"
  [[nodiscard]] std::string name() const;
};

/// What each side tells the other before they choose their ports.
struct Offer {
  std::vector<Endpoint> endpoints;
  std::uint32_t turn = 0;  ///< The connecting side's decides among pairs that are equally good.
  std::optional<std::int64_t> traffic_class;
  std::optional<std::int64_t> service_level;
};

[[nodiscard]] std::string encode(Offer offer);
/// Throws Error if it is malformed.
[[nodiscard]] Offer decode_offer(const std::string& text);

}  // namespace paceline::verbs
