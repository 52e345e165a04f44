#pragma once

#include <map>

#include "runtime/wire/chunk_message.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// A backup's end of the link from its primary. Records come on several lanes, and it hands them on in their order. It
/// acknowledges each just before that, so a backup that is promoted has applied all that it acknowledged.
class BackupReader final : Done {
 public:
  struct Update {
    std::size_t table = 0;
    Lease payload;
  };
  using Entry = std::variant<Record::Body, Update>;

  explicit BackupReader(std::function<void(Entry&)> apply) : apply_(std::move(apply)) {}

  [[nodiscard]] Peer* peer() const { return peer_; }
  void open(Peer& peer) { peer_ = &peer; }
  /// From here on, the primary can have nothing acknowledged.
  void close() {
    early_.clear();
    if (peer_ != nullptr) std::exchange(peer_, nullptr)->cut(running_error("it is no longer the primary"));
  }

  /// Those that are early are bounded by the lanes' windows.
  void take(std::uint64_t number, Entry entry) {
    if (next_ == 0) next_ = number;
    if (number < next_) throw out_of_turn();
    if (number > next_) return (void)early_.emplace(number, std::move(entry));
    hand_on(entry);
    while (!early_.empty() && early_.begin()->first == next_) hand_on(early_.extract(early_.begin()).mapped());
  }

 private:
  void hand_on(Entry& entry) {
    ++next_;
    acknowledge();
    apply_(entry);
  }

  // A put of nothing takes no credit.
  void acknowledge() {
    if (peer_ == nullptr || notes.busy || told_ == next_) return;
    told_ = next_;
    peer_->link().put(Header::of(lane_of_table(0), RecordNumber{next_ - 1}), {}, {}, *this);
  }
  void on_done(bool sent) override {
    if (sent) acknowledge();
  }

  std::function<void(Entry&)> apply_;
  Peer* peer_ = nullptr;
  std::uint64_t next_ = 0;
  std::uint64_t told_ = 0;
  std::map<std::uint64_t, Entry> early_;
};

}  // namespace paceline
