#pragma once

#include "transport/verbs/module/queue_pair.hpp"

namespace paceline::verbs {

/// Whether rdma_cm maps this IP address to the port.
[[nodiscard]] bool cm_maps(const std::string& address, const Port& port);

/// Leads one side of one connection through rdma_cm, which iWARP cannot do without.
class CmConnector final : public Connector {
 public:
  CmConnector(std::shared_ptr<Card> card, Path path, std::uint64_t nonce, bool listens);

  [[nodiscard]] Greeting greeting() const override;
  void connect(const Greeting& peers) override;
  [[nodiscard]] std::unique_ptr<QueuePair> advance() override;
  [[nodiscard]] int event_descriptor() const override { return channel_->fd; }

 private:
  struct Event {
    rdma_cm_event_type type{};
    rdma_cm_id* id = nullptr;
    int status = 0;
    std::uint64_t nonce = 0;
  };

  [[nodiscard]] std::optional<Event> next_event();
  void on_request(const Event& event);
  void open_queue_pair(IdHandle id, int (*greet)(rdma_cm_id*, rdma_conn_param*));

  std::shared_ptr<Card> card_;
  Path path_;
  std::uint64_t nonce_;  // The listener's, on both sides.
  bool listens_;
  EventChannel channel_;
  IdHandle id_;  // The listener; or the connecting id, until its queue pair takes it.
  std::unique_ptr<DeviceQueuePair> queue_pair_;
};

}  // namespace paceline::verbs
