#pragma once

#include <array>

#include "transport/verbs/module/card.hpp"

namespace paceline::verbs {

class DeviceQueuePair final : public QueuePair {
 public:
  /// For a connection that rdma_cm makes, `id` is bound to the port.
  DeviceQueuePair(std::shared_ptr<Card> card, const Port& port, EventChannel channel = {}, IdHandle id = {});
  DeviceQueuePair(const DeviceQueuePair&) = delete;
  DeviceQueuePair& operator=(const DeviceQueuePair&) = delete;
  ~DeviceQueuePair() override;

  [[nodiscard]] ibv_qp* get() const { return queue_pair_; }
  [[nodiscard]] rdma_cm_id* id() const { return id_.get(); }

  [[nodiscard]] Domain& domain() override { return *domain_; }
  [[nodiscard]] std::string port_name() const override { return port_.name(); }
  [[nodiscard]] std::size_t max_message_bytes() const override { return port_.max_message_bytes; }
  [[nodiscard]] std::size_t max_inline_bytes() const override { return max_inline_bytes_; }
  void post_sends(std::span<const Request> chain) override;
  void post_receive(const Request& request) override;
  [[nodiscard]] std::size_t poll(std::span<Completion> completions) override;
  void arm() override;
  [[nodiscard]] int event_descriptor() const override { return completion_channel_->fd; }
  bool take_events() override;
  [[nodiscard]] int fault_descriptor() const override { return card_->event_descriptor(); }
  void take_faults() override { card_->take_events(); }

 private:
  void create_queue_pair();

  // Each must be destroyed before those above it.
  std::shared_ptr<Card> card_;
  Port port_;
  EventChannel channel_;
  IdHandle id_;
  std::shared_ptr<DeviceDomain> domain_;
  Handle<ibv_comp_channel, ibv_destroy_comp_channel> completion_channel_;
  Handle<ibv_cq, ibv_destroy_cq> completions_;
  ibv_qp* queue_pair_ = nullptr;

  std::size_t max_inline_bytes_ = 0;
  std::array<ibv_send_wr, send_depth> requests_{};
  std::array<ibv_sge, send_depth> pieces_{};
  std::array<ibv_wc, completion_depth> polled_{};
};

}  // namespace paceline::verbs
