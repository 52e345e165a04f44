#include "transport/verbs/module/card.hpp"

namespace paceline::verbs {
namespace {

Fabric fabric_of(const ibv_device& device, const ibv_port_attr& port) {
  if (device.transport_type == IBV_TRANSPORT_IWARP) return Fabric::iwarp;
  if (device.transport_type != IBV_TRANSPORT_IB) return Fabric::datagrams_only;
  return port.link_layer == IBV_LINK_LAYER_ETHERNET ? Fabric::roce : Fabric::infiniband;
}

// Empty if the connection outlives the event.
std::string fault_of(const ibv_async_event& event, const Card::Watcher& watcher) {
  bool concerns_it = false;
  switch (event.event_type) {
    case IBV_EVENT_PORT_ERR:
      return static_cast<std::uint32_t>(event.element.port_num) == watcher.port ? "went down" : "";
    case IBV_EVENT_DEVICE_FATAL:
      return "is on a card that has failed or was removed";
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      concerns_it = event.element.qp == watcher.queue_pair;
      break;
    case IBV_EVENT_CQ_ERR:
      concerns_it = event.element.cq == watcher.completions;
      break;
    default:
      break;
  }
  return concerns_it ? fmt::format("reported: {}", ibv_event_type_str(event.event_type)) : "";
}

}  // namespace

Card::Card(ibv_device* device, bool relaxed_ordering)
    : context_(created(ibv_open_device(device), "open the card"), ibv_close_device),
      relaxed_ordering_(relaxed_ordering) {
  make_non_blocking(context_->async_fd);
  // A child could otherwise destroy our queue pairs, or keep them and their pinned memory after we are gone.
  close_on_fork(context_->cmd_fd);
  close_on_fork(context_->async_fd);
}

std::vector<Port> Card::ports() const {
  ibv_device_attr device{};
  require_zero(ibv_query_device(context_.get(), &device), "query the card");
  std::vector<Port> ports;
  for (std::uint32_t number = 1; number <= device.phys_port_cnt; ++number) {
    ibv_port_attr port{};
    require_zero(ibv_query_port(context_.get(), static_cast<std::uint8_t>(number), &port), "query the port");
    ports.push_back({.card = ibv_get_device_name(context_->device),
                     .number = number,
                     .fabric = fabric_of(*context_->device, port),
                     .state = ibv_port_state_str(port.state),
                     .lid = port.lid,
                     .needs_global_header = (port.flags & IBV_QPF_GRH_REQUIRED) != 0,
                     .mtu_bytes = 128U << port.active_mtu,
                     .max_message_bytes = port.max_msg_sz});
  }
  return ports;
}

std::shared_ptr<DeviceDomain> Card::domain(ibv_context* cm_context) {
  auto& domain = domains_[cm_context];
  if (!domain) {
    // rdma_cm's context is not ours to close.
    auto context = cm_context != nullptr ? std::shared_ptr<ibv_context>(context_, cm_context) : context_;
    domain = std::make_shared<DeviceDomain>(std::move(context), relaxed_ordering_);
  }
  return domain;
}

void Card::watch(const Watcher& watcher) {
  take_events();
  watchers_.push_back(watcher);
}

void Card::forget(const QueuePair* owner) {
  std::erase_if(watchers_, [owner](const Watcher& watcher) { return watcher.owner == owner; });
}

// Destroying a queue waits until its events are acknowledged, so that comes first.
void Card::take_events() {
  for (ibv_async_event event{}; ibv_get_async_event(context_.get(), &event) == 0;) {
    ibv_ack_async_event(&event);
    for (const Watcher& watcher : watchers_) {
      const auto fault = fault_of(event, watcher);
      if (!fault.empty() && watcher.owner->on_fault) watcher.owner->on_fault(fault);
    }
  }
}

}  // namespace paceline::verbs
