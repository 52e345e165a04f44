#include "transport/verbs/module/connector.hpp"

#include <arpa/inet.h>

#include <cstring>

namespace paceline::verbs {
namespace {

constexpr int resolve_timeout_ms = 2000;
// A send is at most one cell, and is never split.
constexpr std::size_t least_message_bytes = 1024;

}  // namespace

Handle<addrinfo, freeaddrinfo> socket_address(const std::string& address, std::uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw running_error("'{}' is not an IP address", address);
  }
  return Handle<addrinfo, freeaddrinfo>(found);
}

CmConnector::CmConnector(std::shared_ptr<Domains> domains, std::uint64_t token)
    : domains_(std::move(domains)), token_(token), channel_(open_event_channel()), id_(create_id(channel_)) {}

void CmConnector::listen(const std::string& address) {
  require(rdma_bind_addr(id_.get(), socket_address(address, 0)->ai_addr) == 0 && rdma_listen(id_.get(), 1) == 0,
          "listen for RDMA");
}

void CmConnector::connect(const std::string& address, std::uint16_t port) {
  require(rdma_resolve_addr(id_.get(), nullptr, socket_address(address, port)->ai_addr, resolve_timeout_ms) == 0,
          "resolve the peer's RDMA address");
}

std::uint16_t CmConnector::port() const { return ntohs(rdma_get_src_port(id_.get())); }

// Destroying an id blocks until its events are acknowledged, so each is copied and acknowledged at once.
std::optional<CmConnector::Event> CmConnector::next_event() {
  rdma_cm_event* raw = nullptr;
  if (rdma_get_cm_event(channel_.get(), &raw) != 0) {
    require(errno == EAGAIN || errno == EINTR, "read an rdma_cm event");
    return std::nullopt;
  }
  Event event{.type = raw->event, .id = raw->id, .status = raw->status};
  if (raw->param.conn.private_data != nullptr && raw->param.conn.private_data_len >= sizeof(Greeting)) {
    std::memcpy(&event.greeting, raw->param.conn.private_data, sizeof(Greeting));
  }
  rdma_ack_cm_event(raw);
  return event;
}

std::unique_ptr<QueuePair> CmConnector::advance() {
  while (const auto event = next_event()) {
    switch (event->type) {
      case RDMA_CM_EVENT_ADDR_RESOLVED:
        require(rdma_resolve_route(id_.get(), resolve_timeout_ms) == 0, "resolve the RDMA route");
        break;
      case RDMA_CM_EVENT_ROUTE_RESOLVED:
        open_queue_pair(std::move(id_), rdma_connect);
        break;
      case RDMA_CM_EVENT_CONNECT_REQUEST:
        on_request(*event);
        break;
      case RDMA_CM_EVENT_ESTABLISHED:
        if (!id_) limit_messages(event->greeting);  // Only the connecting side is greeted here.
        return std::move(queue_pair_);
      default:
        throw running_error("rdma_cm reported {} (status {})", rdma_event_str(event->type), event->status);
    }
  }
  return nullptr;
}

void CmConnector::on_request(const Event& event) {
  IdHandle id(event.id);
  if (queue_pair_ || event.greeting.token != token_) {
    rdma_reject(id.get(), nullptr, 0);
    return;
  }
  open_queue_pair(std::move(id), rdma_accept);
  limit_messages(event.greeting);
}

void CmConnector::open_queue_pair(IdHandle id, int (*greet)(rdma_cm_id*, rdma_conn_param*)) {
  auto domain = domains_->of(id->verbs);
  queue_pair_ = std::make_unique<DeviceQueuePair>(channel_, std::move(id), std::move(domain));
  const Greeting greeting{.token = token_, .max_message_bytes = queue_pair_->max_message_bytes()};
  // No reads are allowed. Credits make sure that every send finds a receive, so a retry for one would only hide a bug.
  rdma_conn_param settings{
      .private_data = &greeting, .private_data_len = sizeof greeting, .retry_count = 7, .rnr_retry_count = 0};
  require(greet(queue_pair_->id(), &settings) == 0, "connect over RDMA");
}

void CmConnector::limit_messages(const Greeting& greeting) {
  if (greeting.token != token_ || greeting.max_message_bytes < least_message_bytes) {
    throw running_error("the peer's RDMA greeting is malformed");
  }
  queue_pair_->limit_messages(greeting.max_message_bytes);
}

}  // namespace paceline::verbs
