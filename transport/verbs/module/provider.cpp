#include <ifaddrs.h>
#include <net/if.h>

#include "transport/verbs/module/connector.hpp"

namespace paceline::verbs {
namespace {

int count_devices() {
  int count = 0;
  const Handle<ibv_device*, ibv_free_device_list> devices(ibv_get_device_list(&count));
  return devices ? count : 0;
}

// A link-local address would need a scope that means nothing to the peer.
bool is_routable(const ifaddrs& entry) {
  if (entry.ifa_addr == nullptr || (entry.ifa_flags & IFF_UP) == 0 || (entry.ifa_flags & IFF_LOOPBACK) != 0) {
    return false;
  }
  if (entry.ifa_addr->sa_family != AF_INET6) return entry.ifa_addr->sa_family == AF_INET;
  return !IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6*>(entry.ifa_addr)->sin6_addr);
}

std::string numeric_host(const sockaddr& address) {
  std::array<char, NI_MAXHOST> text{};
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(&address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

class CmProvider final : public Provider {
 public:
  std::vector<Interface> interfaces() override {
    if (count_devices() == 0) {
      throw input_error(
          "this host has no RDMA device; if it has a card, load its driver and install ibverbs-providers");
    }
    ifaddrs* first = nullptr;
    require(::getifaddrs(&first) == 0, "list the network interfaces");
    const Handle<ifaddrs, freeifaddrs> list(first);
    const auto channel = open_event_channel();
    std::vector<Interface> found;
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (!is_routable(*entry)) continue;
      const auto id = create_id(channel);
      if (rdma_bind_addr(id.get(), entry->ifa_addr) == 0 && id->verbs != nullptr) {
        found.push_back({numeric_host(*entry->ifa_addr), ibv_get_device_name(id->verbs->device)});
      }
    }
    if (found.empty()) throw input_error("no RDMA device has an IP address; bring its interface up and give it one");
    return found;
  }

  std::unique_ptr<Connector> listen(const std::string& address, std::uint64_t token) override {
    auto connector = std::make_unique<CmConnector>(domains_, token);
    connector->listen(address);
    return connector;
  }

  std::unique_ptr<Connector> connect(const std::string& address, std::uint16_t port, std::uint64_t token) override {
    auto connector = std::make_unique<CmConnector>(domains_, token);
    connector->connect(address, port);
    return connector;
  }

 private:
  std::shared_ptr<Domains> domains_ = std::make_shared<Domains>();
};

}  // namespace
}  // namespace paceline::verbs

extern "C" paceline::verbs::Provider* paceline_verbs_provider_2() { return new paceline::verbs::CmProvider(); }
