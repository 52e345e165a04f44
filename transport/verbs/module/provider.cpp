#include "transport/verbs/module/cm_connector.hpp"
#include "transport/verbs/module/direct_connector.hpp"

namespace paceline::verbs {
namespace {

// Arenas are safe by themselves, but a driver's queues lie on the heap. The library's protection takes registered
// memory out of a child, so it is used only where the kernel does not copy pinned pages.
ForkSafety protect_from_forks() {
  auto* const status = newer_call<decltype(ibv_is_fork_initialized)>("ibv_is_fork_initialized");
  if (status != nullptr && status() == IBV_FORK_UNNEEDED) return ForkSafety::kernel;
  return ibv_fork_init() == 0 ? ForkSafety::library : ForkSafety::none;
}

class Devices {
 public:
  Devices() : list_(ibv_get_device_list(&count_)) {}

  [[nodiscard]] std::span<ibv_device*> all() const {
    return {list_.get(), list_ ? static_cast<std::size_t>(count_) : 0};
  }

 private:
  int count_ = 0;
  Handle<ibv_device*, ibv_free_device_list> list_;
};

class HostProvider final : public Provider {
 public:
  HostProvider(ForkSafety fork_safety, bool relaxed_ordering)
      : fork_safety_(fork_safety), relaxed_ordering_(relaxed_ordering) {}

  [[nodiscard]] ForkSafety fork_safety() const override { return fork_safety_; }

  std::vector<std::string> cards() override {
    const Devices devices;
    std::vector<std::string> names;
    for (ibv_device* device : devices.all()) names.emplace_back(ibv_get_device_name(device));
    return names;
  }

  std::vector<Port> ports(const std::string& name) override {
    try {
      return card(name)->ports();
    } catch (const Error&) {
      cards_.erase(name);  // A card that comes back after a reset must be opened again.
      throw;
    }
  }

  bool has_address(const Port& port, const std::string& address) override { return cm_maps(address, port); }

  std::unique_ptr<Connector> open(const Path& path, std::uint64_t nonce, bool listens) override {
    if (path.address.empty()) return std::make_unique<DirectConnector>(card(path.port.card), path, nonce);
    return std::make_unique<CmConnector>(card(path.port.card), path, nonce, listens);
  }

 private:
  std::shared_ptr<Card> card(const std::string& name) {
    auto& card = cards_[name];
    if (card) return card;
    const Devices devices;
    for (ibv_device* device : devices.all()) {
      if (ibv_get_device_name(device) == name) return card = std::make_shared<Card>(device, relaxed_ordering_);
    }
    throw running_error("the card is gone");
  }

  ForkSafety fork_safety_;
  bool relaxed_ordering_;
  std::map<std::string, std::shared_ptr<Card>> cards_;
};

}  // namespace
}  // namespace paceline::verbs

extern "C" paceline::verbs::Provider* paceline_verbs_provider_3(bool relaxed_ordering) {
  static const auto fork_safety = paceline::verbs::protect_from_forks();
  return new paceline::verbs::HostProvider(fork_safety, relaxed_ordering);
}
