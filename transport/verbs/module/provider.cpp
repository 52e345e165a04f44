#include "transport/interfaces.hpp"
#include "transport/verbs/module/connector.hpp"

namespace paceline::verbs {
namespace {

int count_devices() {
  int count = 0;
  const Handle<ibv_device*, ibv_free_device_list> devices(ibv_get_device_list(&count));
  return devices ? count : 0;
}

class CmProvider final : public Provider {
 public:
  std::vector<Interface> interfaces() override {
    if (count_devices() == 0) {
      throw input_error(
          "this host has no RDMA device; if it has a card, load its driver and install ibverbs-providers");
    }
    const auto channel = open_event_channel();
    std::vector<Interface> found;
    for (const auto& address : own_addresses()) {
      const auto id = create_id(channel);
      if (rdma_bind_addr(id.get(), socket_address(address, 0)->ai_addr) == 0 && id->verbs != nullptr) {
        found.push_back({address, ibv_get_device_name(id->verbs->device)});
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
