#pragma once

#include <map>

#include "transport/verbs/module/domain.hpp"

namespace paceline::verbs {

/// An open device: its ports, its domain, and its asynchronous events.
class Card {
 public:
  /// What an event can name of one connection.
  struct Watcher {
    QueuePair* owner = nullptr;
    std::uint32_t port = 0;
    const ibv_qp* queue_pair = nullptr;
    const ibv_cq* completions = nullptr;
  };

  Card(ibv_device* device, bool relaxed_ordering);

  [[nodiscard]] std::vector<Port> ports() const;
  /// rdma_cm opens the device for itself, and its queue pairs must be in a domain of that `cm_context`. Null for
  /// others.
  [[nodiscard]] std::shared_ptr<DeviceDomain> domain(ibv_context* cm_context);

  /// It hears only of what happens from now on.
  void watch(const Watcher& watcher);
  void forget(const QueuePair* owner);
  [[nodiscard]] int event_descriptor() const { return context_->async_fd; }
  void take_events();

 private:
  std::shared_ptr<ibv_context> context_;
  bool relaxed_ordering_;
  std::map<ibv_context*, std::shared_ptr<DeviceDomain>> domains_;
  std::vector<Watcher> watchers_;
};

}  // namespace paceline::verbs
