#include "runtime/collective/neighbours.hpp"

#include "runtime/client/worker_role.hpp"

namespace paceline {

void Neighbours::on_message(Peer& peer, Control message) {
  if (const auto* attach = std::get_if<Attach>(&message); attach != nullptr && attach->table < max_tables) {
    weights_[{peer.rank(), attach->table}] = attach->weights;
  } else if (auto* halt = std::get_if<Halt>(&message)) {
    if (halt->for_good) peer.expect_end();
    halts_[peer.rank()] = std::move(*halt);
    check_halts();
  } else {
    throw out_of_turn();
  }
}

awaitable<RemoteSpan> Neighbours::weights_of(const Peer& peer, std::size_t table) {
  const std::pair key{peer.rank(), table};
  co_await until([&] { return weights_.contains(key); },
                 [&] { return fmt::format("{} did not join the ring; look at that process", peer.name()); });
  co_return weights_.at(key);
}

awaitable<void> Neighbours::until(std::function<bool()> ready, std::function<std::string()> complaint) {
  co_await role_.until([&] { return role_.ring_is_broken() || ready(); }, role_.backstop(), complaint);
  if (role_.ring_is_broken()) throw RingBroken();
}

std::uint64_t Neighbours::begin_operation(std::size_t table) {
  if (table >= operations_.size()) operations_.resize(table + 1);
  ++operations_[table];
  check_halts();
  return operations_[table];
}

void Neighbours::halt(bool for_good) {
  for (Peer* peer : slots_) {
    if (peer != nullptr) peer->send(Halt{role_.view().epoch, for_good, operations_});
  }
}

void Neighbours::fence(Rank rank) {
  if (rank.value >= slots_.size() || slots_[rank.value] == nullptr) return;
  slots_[rank.value]->expect_end();
  slots_[rank.value]->link().fail(running_error("it was evicted"));
}

awaitable<void> Neighbours::part() {
  parted_in_ = role_.view().epoch;
  for (Peer*& peer : slots_) {
    if (peer == nullptr) continue;
    peer->expect_end();
    co_await peer->close();
    std::exchange(peer, nullptr)->dismiss();
  }
  weights_.clear();
  halts_.clear();
  operations_.clear();
}

// The coordinator's view may pass a Halt, which is then of an epoch that is over.
void Neighbours::check_halts() {
  for (const auto& [rank, halt] : halts_) {
    if (!halt.for_good && halt.epoch != role_.view().epoch) continue;
    for (std::size_t table = 0; table < std::min(halt.operations.size(), operations_.size()); ++table) {
      if (halt.operations[table] == 0 || operations_[table] <= halt.operations[table]) continue;
      if (halt.for_good || role_.ring_is_broken()) return role_.break_ring();
      role_.abort(running_error(
          "worker {} went to a cut while {} went on; on a ring all must take the same steps, so use bsp if they cannot",
          rank, role_.name()));
    }
  }
}

}  // namespace paceline
