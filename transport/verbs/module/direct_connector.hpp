#pragma once

#include <future>

#include "transport/file.hpp"
#include "transport/verbs/module/queue_pair.hpp"

namespace paceline::verbs {

/// Connects a queue pair from what the peer said over TCP. It needs no rdma_cm, and on InfiniBand no IP address.
class DirectConnector final : public Connector {
 public:
  DirectConnector(std::shared_ptr<Card> card, Path path, std::uint64_t nonce);

  [[nodiscard]] Greeting greeting() const override { return {queue_pair_->get()->qp_num, nonce_}; }
  void connect(const Greeting& peers) override;
  [[nodiscard]] std::unique_ptr<QueuePair> advance() override;
  [[nodiscard]] int event_descriptor() const override { return done_.get(); }

 private:
  void make_ready(const Greeting& peers);

  Path path_;
  std::uint64_t nonce_;
  std::unique_ptr<DeviceQueuePair> queue_pair_;
  File done_;
  std::future<void> ready_;  // Its destructor waits for the thread, which uses all the above.
};

}  // namespace paceline::verbs
