#include "runtime/ring/neighbours.hpp"

#include "runtime/worker/worker_role.hpp"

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
  co_await role_.until([&] { return weights_.contains(key); }, role_.backstop(),
                       [&] { return fmt::format("{} did not join the ring; look at that process", peer.name()); });
  co_return weights_.at(key);
}

std::uint64_t Neighbours::begin_operation(std::size_t table) {
  if (table >= operations_.size()) operations_.resize(table + 1);
  ++operations_[table];
  check_halts();
  return operations_[table];
}

void Neighbours::halt(bool for_good) {
  for (Peer* peer : seats_) {
    if (peer != nullptr) peer->send(Halt{role_.generation(), for_good, operations_});
  }
}

// The coordinator's view may pass a Halt, which is then of a generation that is over.
void Neighbours::check_halts() {
  for (const auto& [rank, halt] : halts_) {
    if (!halt.for_good && halt.generation != role_.generation()) continue;
    for (std::size_t table = 0; table < std::min(halt.operations.size(), operations_.size()); ++table) {
      if (halt.operations[table] == 0 || operations_[table] <= halt.operations[table]) continue;
      role_.abort(running_error(
          "worker {} {} while {} went on; on a ring all workers must take the same steps, so use bsp if they cannot",
          rank, halt.for_good ? "left" : "went to a cut", role_.name()));
    }
  }
}

}  // namespace paceline
