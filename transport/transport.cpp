#include <paceline/transport.hpp>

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

}  // namespace paceline
