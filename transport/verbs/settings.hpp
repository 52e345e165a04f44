#pragma once

#include <paceline/rdma.hpp>

namespace paceline::verbs {

struct CardName {
  std::string card;
  std::uint32_t port = 0;  ///< 0 for all.
};

/// These two throw Error if the text is malformed.
[[nodiscard]] std::vector<CardName> parse_cards(const std::string& list);
/// As sysfs spells it. CUDA's letters are capitals, and nvidia-smi's domain has eight digits.
[[nodiscard]] std::string canonical_pci_address(const std::string& address);

/// Fills in what is unset from the environment. Throws Error, which names the setting or the variable, for a bad value.
[[nodiscard]] RdmaSettings completed(RdmaSettings settings);
/// Those that are set, as "traffic_class = 106, ...".
[[nodiscard]] std::string to_string(RdmaSettings settings);

}  // namespace paceline::verbs
