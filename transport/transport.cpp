#include <array>

#include <paceline/transport.hpp>

#include "transport/link.hpp"

namespace paceline {

std::string_view to_string(Transport transport) {
  switch (transport) {
    case Transport::automatic:
      return "auto";
    case Transport::rdma:
      return "rdma";
    case Transport::shm:
      return "shm";
    case Transport::tcp:
      return "tcp";
  }
  return "unknown";
}

std::string_view to_string(DevicePath path) {
  constexpr std::array<std::string_view, 3> names{"dma-buf", "nvidia-peermem", "staging"};
  return names.at(static_cast<std::size_t>(path));
}

}  // namespace paceline
