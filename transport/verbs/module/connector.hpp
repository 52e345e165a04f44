#pragma once

#include <optional>

#include "transport/verbs/module/queue_pair.hpp"

namespace paceline::verbs {

[[nodiscard]] Handle<addrinfo, freeaddrinfo> socket_address(const std::string& address, std::uint16_t port);

/// Leads one side of one connection through rdma_cm, which picks the device and the GID from the IP route.
class CmConnector final : public Connector {
 public:
  CmConnector(std::shared_ptr<Domains> domains, std::uint64_t token);

  void listen(const std::string& address);
  void connect(const std::string& address, std::uint16_t port);

  [[nodiscard]] std::uint16_t port() const override;
  [[nodiscard]] int event_descriptor() const override { return channel_->fd; }
  [[nodiscard]] std::unique_ptr<QueuePair> advance() override;

 private:
  /// The private data of both sides.
  struct Greeting {
    std::uint64_t token = 0;
    std::uint64_t max_message_bytes = 0;
  };
  struct Event {
    rdma_cm_event_type type{};
    rdma_cm_id* id = nullptr;
    int status = 0;
    Greeting greeting;
  };

  [[nodiscard]] std::optional<Event> next_event();
  void on_request(const Event& event);
  void open_queue_pair(IdHandle id, int (*greet)(rdma_cm_id*, rdma_conn_param*));
  void limit_messages(const Greeting& greeting);

  std::shared_ptr<Domains> domains_;
  std::uint64_t token_;
  EventChannel channel_;
  IdHandle id_;  // The listener; or the connecting id, until its queue pair takes it.
  std::unique_ptr<DeviceQueuePair> queue_pair_;
};

}  // namespace paceline::verbs
