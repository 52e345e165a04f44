#pragma once

#include <future>

#include "runtime/communicator/connection.hpp"
#include "runtime/communicator/transfers.hpp"

namespace paceline::communication {

/// Runs a Communicator's collectives, one after the other.
class CollectiveQueue {
 public:
  explicit CollectiveQueue(Members& members) : members_(members) {}

  void push(RequestPointer request) { queue_.push_back(std::move(request)); }
  /// Moves what can be moved, and ends the requests that are done. Throws Error if one cannot go on.
  void advance();
  /// Another rank has found that its call differs from this one's. Returns the error that names both.
  [[nodiscard]] Error on_mismatch(std::uint32_t rank, const Mismatch& mismatch) const;

  /// The one that is under way, or null.
  [[nodiscard]] const Request* current() const { return queue_.empty() ? nullptr : queue_.front().get(); }
  /// How many are done.
  [[nodiscard]] std::uint64_t number() const { return number_; }
  /// The ranks that the current one has still to hear from, or else to send to.
  [[nodiscard]] std::vector<std::uint32_t> awaited_ranks() const;
  [[nodiscard]] bool needs(std::uint32_t rank) const;
  /// Those that are not done, once the links are closed.
  [[nodiscard]] std::deque<RequestPointer> take_all() {
    own_copy_ = {};
    return std::exchange(queue_, {});
  }

 private:
  [[nodiscard]] Channel& channel(std::uint32_t rank, Connection::Use use) const {
    return members_.connections[rank]->channels[use];
  }
  void begin(const Request& request);
  void begin_stage(const Request& request);
  /// Returns whether the stage is done.
  bool step(const Request& request);
  bool reduce_piece(const Request& request);
  void check_call_of(std::uint32_t rank, const Request& request);

  Members& members_;
  std::deque<RequestPointer> queue_;
  std::vector<Stage> stages_;  // Empty if the request runs as it is, among all ranks.
  std::size_t stage_ = 0;
  std::vector<std::byte> stage_scratch_;
  std::vector<std::uint32_t> ranks_;   // Of the stage. Its transfers go by their places here.
  std::vector<std::uint32_t> others_;  // From the next rank on, so that not all send to one at once.
  std::uint32_t place_ = 0;
  std::uint64_t number_ = 0;
  bool has_begun_ = false;
  bool has_sent_mismatch_ = false;
  Transfers transfers_;
  std::future<void> own_copy_;  // Its destructor waits.
  std::size_t reduced_bytes_ = 0;
  std::vector<const std::byte*> operands_;
};

}  // namespace paceline::communication
