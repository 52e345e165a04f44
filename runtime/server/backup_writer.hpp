#pragma once

#include <deque>

#include "runtime/wire/chunk_message.hpp"
#include "runtime/wire/peer.hpp"

namespace paceline {

/// A primary's end of the link to its backup. It numbers the records, and knows which the backup has. While it is
/// closed, the partition has no backup, and nothing waits for one.
class BackupWriter {
 public:
  [[nodiscard]] Peer* peer() const { return peer_; }
  void open(Peer& peer) { peer_ = &peer; }
  /// Only on the coordinator's word, since until then the backup may be promoted.
  void close() {
    if (peer_ != nullptr) std::exchange(peer_, nullptr)->cut(running_error("it is no longer the backup"));
    acknowledge(last_);
  }

  /// These two return the record's number.
  template <class Body>
  std::uint64_t append(Body body) {
    if (peer_ == nullptr) return 0;
    Control message;
    Record& record = message.emplace<Record>();
    record.number = ++last_;
    record.body.emplace<Body>(std::move(body));
    const auto bytes = std::make_shared<const std::string>(encode(message));
    sizes_.emplace_back(last_, bytes->size());
    bytes_in_flight_ += bytes->size();
    peer_->send(bytes);
    return last_;
  }
  std::uint64_t lend(std::size_t table, LocalSpan payload, Done& done) {
    peer_->link().lend(Header::of(lane_of_table(table), RecordNumber{++last_}), payload, done);
    return last_;
  }

  [[nodiscard]] bool has(std::uint64_t record) const { return record <= acknowledged_; }
  /// Of the records that were appended.
  [[nodiscard]] std::size_t bytes_in_flight() const { return bytes_in_flight_; }
  /// Once it has all records so far, which may be now.
  void when_acknowledged(std::function<void()> action) {
    has(last_) ? action() : (void)waiting_.emplace_back(last_, std::move(action));
  }

  void acknowledge(std::uint64_t record) {
    if (record > last_) throw running_error("it acknowledged a record that was never sent");
    acknowledged_ = std::max(acknowledged_, record);
    for (; !sizes_.empty() && has(sizes_.front().first); sizes_.pop_front()) bytes_in_flight_ -= sizes_.front().second;
    while (!waiting_.empty() && has(waiting_.front().first)) {
      const auto action = std::move(waiting_.front().second);
      waiting_.pop_front();
      action();
    }
  }

 private:
  Peer* peer_ = nullptr;
  std::uint64_t last_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::deque<std::pair<std::uint64_t, std::size_t>> sizes_;
  std::size_t bytes_in_flight_ = 0;
  std::deque<std::pair<std::uint64_t, std::function<void()>>> waiting_;
};

}  // namespace paceline
