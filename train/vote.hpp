#pragma once

#include <paceline/worker.hpp>

namespace paceline::train {

/// Lets workers that push in rounds agree, in one round trip, on whether any of them has been interrupted. A round that
/// only some had pushed to could not be taken up again.
class Vote {
 public:
  /// All workers make this call.
  [[nodiscard]] static boost::asio::awaitable<Vote> declare(Worker& worker, bool on_ring);
  /// A snapshot that is to be loaded needs every table.
  static void add_to(Snapshot& snapshot);

  /// Returns whether any worker said yes. All get the same answer.
  [[nodiscard]] boost::asio::awaitable<bool> any(bool says_yes);

 private:
  explicit Vote(Table table) : table_(std::move(table)) {}

  Table table_;
};

}  // namespace paceline::train
