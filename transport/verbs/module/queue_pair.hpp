#pragma once

#include <algorithm>
#include <array>

#include "transport/verbs/module/domain.hpp"

namespace paceline::verbs {

class DeviceQueuePair final : public QueuePair {
 public:
  /// `id` must be bound to the domain's device.
  DeviceQueuePair(EventChannel channel, IdHandle id, std::shared_ptr<DeviceDomain> domain);

  [[nodiscard]] rdma_cm_id* id() const { return id_.get(); }
  void limit_messages(std::size_t bytes) { max_message_bytes_ = std::min(max_message_bytes_, bytes); }

  [[nodiscard]] Domain& domain() override { return *domain_; }
  [[nodiscard]] std::size_t max_message_bytes() const override { return max_message_bytes_; }
  [[nodiscard]] std::size_t max_inline_bytes() const override { return max_inline_bytes_; }
  void post_sends(std::span<const Request> chain) override;
  void post_receive(const Request& request) override;
  [[nodiscard]] std::size_t poll(std::span<Completion> completions) override;
  void arm() override;
  [[nodiscard]] int event_descriptor() const override { return completion_channel_->fd; }
  bool take_events() override;

 private:
  static void disconnect(rdma_cm_id* id);
  void create_queue_pair();

  // Each must be destroyed before those above it.
  EventChannel channel_;
  IdHandle id_;
  std::shared_ptr<DeviceDomain> domain_;
  Handle<ibv_comp_channel, ibv_destroy_comp_channel> completion_channel_;
  Handle<ibv_cq, ibv_destroy_cq> completions_;
  Handle<rdma_cm_id, disconnect> queue_pair_;

  std::size_t max_message_bytes_ = 0;
  std::size_t max_inline_bytes_ = 0;
  std::array<ibv_send_wr, send_depth> requests_{};
  std::array<ibv_sge, send_depth> pieces_{};
  std::array<ibv_wc, completion_depth> polled_{};
};

}  // namespace paceline::verbs
