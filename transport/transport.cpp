#include <array>

#include <paceline/transport.hpp>

#include "base/names.hpp"
#include "transport/link.hpp"

namespace paceline {

std::span<const std::string_view> transport_names() {
  static constexpr std::array<std::string_view, 4> names{"auto", "rdma", "shm", "tcp"};
  return names;
}

std::string_view to_string(Transport transport) {
  const auto place = static_cast<std::size_t>(transport);
  return place < transport_names().size() ? transport_names()[place] : "unknown";
}

Transport transport_called(std::string_view name) {
  return value_called<Transport>(name, transport_names(), "transport");
}

std::span<const std::string_view> encryption_names() {
  static constexpr std::array<std::string_view, 3> names{"auto", "on", "off"};
  return names;
}

Encryption encryption_called(std::string_view name) {
  return value_called<Encryption>(name, encryption_names(), "encryption");
}

std::string_view to_string(DevicePath path) {
  constexpr std::array<std::string_view, 3> names{"dma-buf", "nvidia-peermem", "staging"};
  return names.at(static_cast<std::size_t>(path));
}

}  // namespace paceline
