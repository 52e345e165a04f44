#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace paceline {

/// How a role uses RDMA. What is unset comes from the variable PACELINE_RDMA_<NAME>, or else has the default below.
struct RdmaSettings {
  /// The cards that may be used, each with a port or with all of them: "mlx5_0,mlx5_1:2". By default all.
  std::string cards;
  /// Whether links are spread over all of those, and not only over the nearest. By default false.
  std::optional<bool> all_cards;
  /// By default a RoCE v2 entry with an IP address, if the port has one.
  std::optional<std::int64_t> gid_index;
  /// The IP header's whole byte, which is four times the DSCP plus the ECN bits. By default the peer's, or else 0.
  std::optional<std::int64_t> traffic_class;
  /// By default the peer's, or else 0.
  std::optional<std::int64_t> service_level;
  /// The entry of InfiniBand's partition table. By default 0.
  std::optional<std::int64_t> pkey_index;
  /// A packet is sent again after 4.096 microseconds times 2 to this power. By default 18, which is 1.07 s.
  std::optional<std::int64_t> ack_timeout;
  /// How often it is sent again before the link fails. By default 7.
  std::optional<std::int64_t> retry_count;
  /// Whether the card may reorder a payload's PCIe writes. By default true.
  std::optional<bool> relaxed_ordering;
  /// Whether rdma_cm connects the queue pairs, as it always does on iWARP. By default false.
  std::optional<bool> rdma_cm;

  /// The PCI address of this role's GPU, such as "0000:3b:00.0". Without one, the nearest cards are those on the NUMA
  /// nodes where the role may run. It differs from role to role, and so has no variable.
  std::string near;

  /// One of the settings that have a variable.
  struct Field {
    std::string_view key;  ///< As in a job file: "rdma.cards".
    std::variant<std::string*, std::optional<std::int64_t>*, std::optional<bool>*> value;
    std::int64_t least = 0;
    std::int64_t most = 0;

    [[nodiscard]] std::string_view name() const { return key.substr(key.find('.') + 1); }
  };
  [[nodiscard]] std::vector<Field> fields();
};

}  // namespace paceline
