#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/asio/io_context.hpp>

#include "transport/arena.hpp"
#include "transport/verbs/provider.hpp"

namespace paceline::verbs {

/// One write each way on a new queue pair. Connecting sends no data, so it succeeds between two ports that have no
/// route, or whose switch has a smaller MTU.
class Trial {
 public:
  /// Posts a receive. If the trial fails, the queue pair must be destroyed before this object.
  explicit Trial(QueuePair& queue_pair);

  /// Tells the peer where to write.
  [[nodiscard]] std::string word() const;
  /// Throws Error unless both writes land in time. Afterwards nothing is posted.
  boost::asio::awaitable<void> run(boost::asio::io_context& loop, std::string peers_word, bool connected_first);

 private:
  [[nodiscard]] std::span<std::byte> part(std::size_t index, std::size_t bytes) const;
  void send(const std::string& peers_word);

  QueuePair& queue_pair_;
  std::shared_ptr<Arena> arena_;
  std::shared_ptr<Region> region_;
};

}  // namespace paceline::verbs
