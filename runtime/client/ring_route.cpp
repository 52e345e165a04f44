#include <algorithm>

#include "runtime/client/reduction.hpp"
#include "runtime/client/worker_role.hpp"

namespace paceline {
namespace {

// The chunks that a member has started and not yet seen the result of. With few, a result follows its sum while that is
// still in cache, instead of queueing behind all the other sums.
constexpr std::size_t started_window = 4;

// A chunk starts at the member after its owner. Each member adds its gradient and lends the sum on; the owner runs the
// rule; and the result is put from weights to weights, round the ring again. Where there is a backup, the first hop
// carries the whole sum instead, and the next member runs the rule too.
//
// A sum waits only for its receiver's own gradient, never for a credit further on, so the ring cannot deadlock. And a
// result exists only once every member was ready for the chunk, so no put lands under a running pass.
class RingRoute final : public Route {
 public:
  explicit RingRoute(WorkerTable& table)
      : table_(table),
        members_(table.role().view().members),
        place_(table.role().group().place()),
        chunks_(table.layout().chunks),
        reduction_(table, place_),
        states_(chunks_.size()) {}

  awaitable<void> open() override {
    if (members_.size() == 1) co_return;
    WorkerRole& role = table_.role();
    const auto previous = members_[(place_ + members_.size() - 1) % members_.size()];
    previous_ = co_await role.link_to(previous);
    next_ = co_await role.link_to(members_[after(place_)]);
    table_.expose(*previous_, table_.host_landing());
    table_.prepare_to_send(*next_);
    Link& link = previous_->link();
    link.open_inbox(lane_of_table(table_.index()), inbox_window(table_.spec(), link.info().transport, chunks_, 1));
    next_weights_ = co_await role.neighbours().weights_of(*next_, table_.index());
    if (next_weights_.bytes != table_.layout().bytes) throw running_error("{} has another table", next_->name());
  }

  void begin() override {
    reduction_.begin();
    ready_ = 0;
    next_to_start_ = 0;
  }

  void on_ready(std::uint32_t chunk, std::uint64_t used) override {
    if (reduction_.moves_nothing()) return reduction_.chunk_done(chunk, 0, false, false);
    State& state = states_[chunk];
    state.used = used;
    state.refused = false;
    ready_ = chunk + 1;
    if (starts(chunk)) return start_due();
    if (state.arrived && reduction_.is_current(state.incoming)) add_and_pass_on(chunk);
  }

  void on_message(Peer& peer, const Header& header, Lease lease) override {
    const RingMessage message = reduction_.checked(header, lease);
    const auto chunk = message.chunk.value;
    State& state = states_[chunk];
    if (&peer != (message.phase == Phase::receipt ? next_ : previous_)) throw out_of_turn();
    if (message.phase == Phase::receipt) {
      if (!reduction_.is_current(message) || !std::exchange(state.awaits_receipt, false)) throw out_of_turn();
      return finish(chunk, message);
    }
    if (message.phase != Phase::sum) {
      const bool is_update = message.phase == Phase::update;
      if (!reduction_.is_current(message) || is_update != (starts(chunk) && keeps_backups()) ||
          !std::exchange(state.awaits_result, false)) {
        throw out_of_turn();
      }
      if (starts(chunk)) --started_;
      is_update ? follow(chunk, partial_of(message, lease)) : spread(chunk, message);
      lease.drop();
      return start_due();
    }
    if (starts(chunk) || state.arrived || state.awaits_result || message.operation == state.incoming.operation) {
      throw out_of_turn();
    }
    state.incoming = message;
    state.lease = std::move(lease);
    state.arrived = true;
    if (chunk < ready_ && reduction_.is_current(message)) add_and_pass_on(chunk);
  }

  void abandon() override {
    for (State& state : states_) state.lease.drop();
  }

  [[nodiscard]] std::optional<Rank> writer() const override {
    if (std::ranges::none_of(states_, &State::awaits_result)) return std::nullopt;
    return Rank{previous_->rank()};
  }

  [[nodiscard]] std::string awaited() const override {
    return previous_ != nullptr ? previous_->name() + ", or a worker before it in the ring" : "itself";
  }

 private:
  using Phase = RingMessage::Phase;

  struct State {
    std::uint64_t used = 0;
    bool refused = false;
    bool arrived = false;
    bool awaits_result = false;
    bool awaits_receipt = false;
    RingMessage incoming;
    Lease lease;
    WorkerTable::Transfer sum;
    WorkerTable::Transfer result;
    WorkerTable::Transfer receipt;
  };

  [[nodiscard]] std::uint32_t after(std::uint32_t place) const {
    return (place + 1) % static_cast<std::uint32_t>(members_.size());
  }
  [[nodiscard]] bool starts(std::uint32_t chunk) const { return after(chunks_[chunk].owner) == place_; }

  [[nodiscard]] bool keeps_backups() const { return table_.backup() && pushes(table_.request().operation); }

  void start_due() {
    for (; next_to_start_ < ready_ && started_ < started_window; ++next_to_start_) {
      const auto chunk = next_to_start_;
      if (!starts(chunk)) continue;
      State& state = states_[chunk];
      const Partial own = reduction_.own_part(chunk, state.used, state.refused);
      if (next_ == nullptr) {
        spread(chunk, conclude(chunk, std::array{own}));
      } else {
        ++started_;
        pass_on(chunk, own);
      }
    }
  }

  void add_and_pass_on(std::uint32_t chunk) {
    State& state = states_[chunk];
    state.arrived = false;
    const Partial earlier = partial_of(state.incoming, state.lease);
    const Partial own = reduction_.own_part(chunk, state.used, state.refused);
    if (chunks_[chunk].owner == place_ && keeps_backups())
      return lead(chunk, reduction_.sum(chunk, earlier, own, own.values));
    if (chunks_[chunk].owner == place_) {
      const RingMessage result = conclude(chunk, std::array{earlier, own});
      state.lease.drop();
      return spread(chunk, result);
    }
    const Partial sum = reduction_.combine(chunk, earlier, own, own.values);
    state.lease.drop();
    pass_on(chunk, sum);
  }

  void pass_on(std::uint32_t chunk, const Partial& sum) {
    states_[chunk].awaits_result = true;
    table_.lend(*next_, reduction_.message(chunk, sum), payload_of(sum), states_[chunk].sum);
  }

  // The owner's step ends only when the backup has the update.
  void lead(std::uint32_t chunk, const Partial& sum) {
    State& state = states_[chunk];
    state.lease.drop();
    state.awaits_receipt = true;
    RingMessage update = reduction_.message(chunk, sum);
    update.phase = Phase::update;
    table_.lend(*next_, update, payload_of(sum), state.sum);
    (void)conclude(chunk, std::array{sum});
  }

  void follow(std::uint32_t chunk, const Partial& sum) {
    const RingMessage result = conclude(chunk, std::array{sum});
    RingMessage receipt = result;
    receipt.phase = Phase::receipt;
    table_.put(*previous_, receipt, {}, {}, states_[chunk].receipt);
    spread(chunk, result);
  }

  [[nodiscard]] RingMessage conclude(std::uint32_t chunk, std::span<const Partial> parts) {
    RingMessage result = reduction_.message(chunk, {});
    result.phase = Phase::result;
    result.refused = reduction_.conclude(chunk, parts) ? 0 : 1;
    for (const Partial& part : parts) {
      result.counted += part.counted;
      if (part.cut_due) result.cut_due = 1;
    }
    return result;
  }

  void spread(std::uint32_t chunk, const RingMessage& result) {
    State& state = states_[chunk];
    if (after(place_) != chunks_[chunk].owner) {
      const LocalSpan payload = table_.chunk_weights(chunk);
      table_.put(*next_, result, payload, next_weights_.subspan(chunks_[chunk].offset_bytes(), payload.bytes),
                 state.result);
    }
    finish(chunk, result);
  }

  void finish(std::uint32_t chunk, const RingMessage& result) {
    table_.chunk_changed(chunk);
    reduction_.chunk_done(chunk, result.counted, states_[chunk].refused || result.refused != 0, result.cut_due != 0);
  }

  WorkerTable& table_;
  std::vector<Rank> members_;
  std::uint32_t place_;
  const std::vector<Chunk>& chunks_;
  Reduction reduction_;
  Peer* previous_ = nullptr;
  Peer* next_ = nullptr;
  RemoteSpan next_weights_;

  std::vector<State> states_;
  std::uint32_t ready_ = 0;
  std::uint32_t next_to_start_ = 0;
  std::size_t started_ = 0;
};

}  // namespace

std::unique_ptr<Route> make_ring_route(WorkerTable& table) { return std::make_unique<RingRoute>(table); }

}  // namespace paceline
