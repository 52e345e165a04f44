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
    all_swap_ = power == members.size();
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
      // The peer is at most one operation ahead. With a third slot it never waits, so its credits ride on our sums.
      swap.peer->link().open_inbox(lane_of_table(table_.index()),
                                   {.slots = 3, .slot_bytes = table_.layout().bytes, .delays_credits = true});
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
      const auto parts = swap.peer_is_first ? std::array{theirs, ours} : std::array{ours, theirs};
      if (all_swap_ && next_ + 1 == swaps_.size()) {  // The rule adds them on its way, which saves a pass.
        ++next_;
        sent_ = false;
        conclude(parts);
        return swap.lease.drop();
      }
      const auto to = sums_->span().subspan(next_ * table_.layout().bytes, table_.layout().chunks[0].bytes());
      sum_ = reduction_.combine(0, parts[0], parts[1], to);
      swap.lease.drop();
    }
    conclude({&sum_, 1});
  }

  void conclude(std::span<const Partial> parts) {
    const bool applied = reduction_.conclude(0, parts);
    table_.chunk_changed(0);
    const auto counted = parts.front().counted + (parts.size() > 1 ? parts.back().counted : 0);
    reduction_.chunk_done(0, counted, refused_ || !applied, parts.front().cut_due || parts.back().cut_due);
  }

  WorkerTable& table_;
  Reduction reduction_;
  std::vector<Swap> swaps_;
  std::shared_ptr<Arena> sums_;
  bool all_swap_ = false;  // No member is handed the total, so all can make it in the same other way.

  Partial sum_;
  std::size_t next_ = 0;  // Past the end between operations.
  bool sent_ = false;
  bool refused_ = false;
};

}  // namespace

std::unique_ptr<Route> make_butterfly_route(WorkerTable& table) { return std::make_unique<ButterflyRoute>(table); }

}  // namespace paceline
