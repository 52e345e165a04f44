#include "transport/verbs/module/cm_connector.hpp"

#include <arpa/inet.h>
#include <netdb.h>

#include <cstring>

namespace paceline::verbs {
namespace {

constexpr int resolve_timeout_ms = 2000;

Handle<addrinfo, freeaddrinfo> socket_address(const std::string& address, std::uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (::getaddrinfo(address.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw running_error("'{}' is not an IP address", address);
  }
  return Handle<addrinfo, freeaddrinfo>(found);
}

bool bind_to(const IdHandle& id, const std::string& address) {
  return rdma_bind_addr(id.get(), socket_address(address, 0)->ai_addr) == 0;
}

bool set_option(rdma_cm_id* id, int option, std::uint8_t value) {
  return rdma_set_option(id, RDMA_OPTION_ID, option, &value, sizeof value) == 0;
}

bool is_on(const IdHandle& id, const Port& port) {
  return id->verbs != nullptr && ibv_get_device_name(id->verbs->device) == port.card && id->port_num == port.number;
}

}  // namespace

bool cm_maps(const std::string& address, const Port& port) {
  const auto channel = open_event_channel();
  const auto id = create_id(channel);
  return bind_to(id, address) && is_on(id, port);
}

CmConnector::CmConnector(std::shared_ptr<Card> card, Path path, std::uint64_t nonce, bool listens)
    : card_(std::move(card)),
      path_(std::move(path)),
      nonce_(nonce),
      listens_(listens),
      channel_(open_event_channel()),
      id_(create_id(channel_)) {
  if (path_.traffic_class) {
    require(set_option(id_.get(), RDMA_OPTION_ID_TOS, *path_.traffic_class), "set the traffic class");
  }
  require(bind_to(id_, path_.address), "bind an RDMA address");
  if (listens_) require(rdma_listen(id_.get(), 1) == 0, "listen for RDMA");
}

Greeting CmConnector::greeting() const { return {ntohs(rdma_get_src_port(id_.get())), nonce_}; }

void CmConnector::connect(const Greeting& peers) {
  if (listens_) return;
  nonce_ = peers.nonce;
  const auto peer = socket_address(path_.peer_address, static_cast<std::uint16_t>(peers.number));
  require(rdma_resolve_addr(id_.get(), nullptr, peer->ai_addr, resolve_timeout_ms) == 0,
          "resolve the peer's RDMA address");
}

// Destroying an id blocks until its events are acknowledged, so each is copied and acknowledged at once.
std::optional<CmConnector::Event> CmConnector::next_event() {
  rdma_cm_event* raw = nullptr;
  if (rdma_get_cm_event(channel_.get(), &raw) != 0) {
    require(errno == EAGAIN || errno == EINTR, "read an rdma_cm event");
    return std::nullopt;
  }
  Event event{.type = raw->event, .id = raw->id, .status = raw->status};
  if (raw->param.conn.private_data != nullptr && raw->param.conn.private_data_len >= sizeof event.nonce) {
    std::memcpy(&event.nonce, raw->param.conn.private_data, sizeof event.nonce);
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
        return std::move(queue_pair_);
      default:
        throw running_error("rdma_cm reported {} (status {})", rdma_event_str(event->type), event->status);
    }
  }
  return nullptr;
}

void CmConnector::on_request(const Event& event) {
  IdHandle id(event.id);
  if (queue_pair_ || event.nonce != nonce_) {
    rdma_reject(id.get(), nullptr, 0);
    return;
  }
  open_queue_pair(std::move(id), rdma_accept);
}

void CmConnector::open_queue_pair(IdHandle id, int (*greet)(rdma_cm_id*, rdma_conn_param*)) {
  if (!is_on(id, path_.port)) throw running_error("rdma_cm's route goes through another port");
  // An old kernel lacks the option, and takes the timeout from the route.
  set_option(id.get(), RDMA_OPTION_ID_ACK_TIMEOUT, path_.ack_timeout);
  queue_pair_ = std::make_unique<DeviceQueuePair>(card_, path_.port, channel_, std::move(id));
  // No reads are allowed. Credits make sure that every send finds a receive, so a retry for one would only hide a bug.
  rdma_conn_param settings{.private_data = &nonce_,
                           .private_data_len = sizeof nonce_,
                           .retry_count = path_.retry_count,
                           .rnr_retry_count = 0};
  require(greet(queue_pair_->id(), &settings) == 0, "connect over RDMA");
}

}  // namespace paceline::verbs
