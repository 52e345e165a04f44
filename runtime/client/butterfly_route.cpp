#include <algorithm>
#include <bit>

#include "runtime/client/reduction.hpp"
#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// Recursive doubling. The members beyond a power of two first hand their gradient to one within it, and get the total
// back at the end. Both sides of a swap add in one order, so all end with the same bits and can each run the rule.
class ButterflyRoute final : public Route {
 public:
  explicit ButterflyRoute(WorkerTable& table) : table_(table), reduction_(table, 0) {
    const auto& members = table.role().view().members;
    const std::size_t place = table.role().group().place();
    const auto power = std::bit_floor(members.size());
    const auto add = [&](std::size_t other, Kind kind) { swaps_.push_back({members[other], kind, other < place}); };
    if (place >= power) {
      add(place - power, Kind::hand_over);
    } else {
      if (place + power < members.size()) add(place + power, Kind::take_over);
      for (std::size_t distance = 1; distance < power; distance *= 2) add(place ^ distance, Kind::swap);
      if (place + power < members.size()) add(place + power, Kind::hand_back);
    }
    // Each sum has memory of its own, since the peer may still be reading the one before.
    sums_ = Arena::allocate(swaps_.size() * table.layout().bytes, Sharing::read);
    next_ = swaps_.size();
  }

  awaitable<void> open() override {
    for (Swap& swap : swaps_) {
      swap.peer = co_await table_.role().link_to(swap.rank);
      table_.prepare_to_send(*swap.peer);
      swap.peer->link().prepare(*sums_);
      if (swap.kind == Kind::hand_back) continue;
      // Two slots, so that a message need not wait for the credit of the last operation's.
      swap.peer->link().open_inbox(lane_of_table(table_.index()), {2, table_.layout().bytes});
    }
  }

  void begin() override { reduction_.begin(); }

  void on_ready(std::uint32_t /*chunk*/, std::uint64_t used) override {
    if (reduction_.moves_nothing()) return reduction_.chunk_done(0, 0, false, false);
    refused_ = false;
    sum_ = reduction_.own_part(0, used, refused_);
    next_ = 0;
    advance();
  }

  void on_message(Peer& peer, const Header& header, Lease lease) override {
    const RingMessage message = reduction_.checked(header, lease);
    const auto swap = std::ranges::find(swaps_, &peer, &Swap::peer);
    if (swap == swaps_.end() || swap->arrived || message.phase != RingMessage::Phase::sum ||
        message.operation == swap->incoming.operation) {
      throw out_of_turn();
    }
    swap->incoming = message;
    swap->lease = std::move(lease);
    swap->arrived = true;
    if (next_ < swaps_.size()) advance();
  }

  void abandon() override {
    for (Swap& swap : swaps_) swap.lease.drop();
  }

  [[nodiscard]] std::string awaited() const override {
    if (swaps_.empty()) return "itself";
    return swaps_[std::min(next_, swaps_.size() - 1)].peer->name() + ", or a worker that it waits for";
  }

 private:
  enum class Kind : std::uint8_t { swap, hand_over, take_over, hand_back };

  struct Swap {
    Rank rank;
    Kind kind = Kind::swap;
    bool peer_is_first = false;
    Peer* peer = nullptr;
    bool arrived = false;
    RingMessage incoming;
    Lease lease;
    WorkerTable::Transfer transfer;
  };

  void advance() {
    for (; next_ < swaps_.size(); ++next_, sent_ = false) {
      Swap& swap = swaps_[next_];
      if (!std::exchange(sent_, true) && swap.kind != Kind::take_over) {
        table_.lend(*swap.peer, reduction_.message(0, sum_), payload_of(sum_), swap.transfer);
      }
      if (swap.kind == Kind::hand_back) continue;
      if (!std::exchange(swap.arrived, false)) return;
      const Partial theirs = partial_of(swap.incoming, swap.lease);
      const Partial ours = swap.kind == Kind::hand_over ? Partial{} : sum_;
      const auto to = sums_->span().subspan(next_ * table_.layout().bytes, table_.layout().chunks[0].bytes());
      sum_ = swap.peer_is_first ? reduction_.combine(0, theirs, ours, to) : reduction_.combine(0, ours, theirs, to);
      swap.lease.drop();
    }
    const bool applied = reduction_.conclude(0, std::array{sum_});
    table_.chunk_changed(0);
    reduction_.chunk_done(0, sum_.counted, refused_ || !applied, sum_.cut_due);
  }

  WorkerTable& table_;
  Reduction reduction_;
  std::vector<Swap> swaps_;
  std::shared_ptr<Arena> sums_;

  Partial sum_;
  std::size_t next_ = 0;  // Past the end between operations.
  bool sent_ = false;
  bool refused_ = false;
};

}  // namespace

std::unique_ptr<Route> make_butterfly_route(WorkerTable& table) { return std::make_unique<ButterflyRoute>(table); }

}  // namespace paceline
