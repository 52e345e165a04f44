#include "runtime/collective/neighbours.hpp"

#include "runtime/wire/chunk_message.hpp"

namespace paceline {

void Neighbours::break_ring() {
  is_broken_ = true;
  on_broken_();
  role_.notify();
}

// The higher rank dials.
awaitable<Peer*> Neighbours::link_to(Rank rank, bool is_late) {
  const Identity identity{RoleKind::worker, rank.value};
  const Options& options = role_.options();
  if (slots_[rank.value] == nullptr && rank.value < options.rank) {
    const Reply found = co_await router_.finish(router_.start(Identity{RoleKind::coordinator}, Lookup{rank}));
    try {
      Peer* peer = co_await role_.reach(identity, router_.coordinator().dialable(found.texts.at(0)), options.transport,
                                        options.timeouts.silence, [this] { return is_broken_; });
      Hello greeting = role_.hello();
      greeting.epoch = group_.view().epoch;
      if (peer != nullptr) peer->send(greeting);
      if (peer != nullptr) role_.log_transports({peer});
      slots_[rank.value] = peer;
    } catch (const Error& error) {
      if (error.kind() == Error::Kind::input || role_.failure() || is_late) throw;
      // The second time, the fault is more likely here than at two others.
      if (std::exchange(failed_to_dial_, true)) role_.drop_out(error);
      if (!role_.ending()) report(rank, error);
    }
  }
  co_await until(
      [&] { return slots_[rank.value] != nullptr; },
      [&] { return fmt::format("{} did not connect to {}; look at that process", identity.name(), role_.name()); });
  co_return slots_[rank.value];
}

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
  co_await role_.until([&] { return is_broken_ || ready(); }, role_.backstop(), complaint);
  if (is_broken_) throw PeerLost("the ring is broken");
}

std::uint64_t Neighbours::begin_operation(std::size_t table) {
  if (table >= operations_.size()) operations_.resize(table + 1);
  ++operations_[table];
  check_halts();
  return operations_[table];
}

void Neighbours::halt(bool for_good) {
  for (Peer* peer : slots_) {
    if (peer != nullptr) peer->send(Halt{group_.view().epoch, for_good, operations_});
  }
}

void Neighbours::report(Rank rank, const Error& error) {
  router_.coordinator().send(reports_.emplace_back(rank, error.what(), group_.view().epoch));
}

void Neighbours::report_again() {
  for (const Eviction& report : reports_) router_.coordinator().send(report);
}

void Neighbours::fence(Rank rank) {
  if (rank.value >= slots_.size() || slots_[rank.value] == nullptr) return;
  slots_[rank.value]->expect_end();
  slots_[rank.value]->link().fail(running_error("it was evicted"));
}

awaitable<void> Neighbours::close() {
  break_ring();
  closed_in_ = group_.view().epoch;
  for (Peer*& peer : slots_) {
    if (peer == nullptr) continue;
    peer->expect_end();
    co_await peer->close();
    std::exchange(peer, nullptr)->dismiss();
  }
  weights_.clear();
  halts_.clear();
  reports_.clear();
  operations_.clear();
  is_broken_ = false;
}

// The coordinator's view may pass a Halt, which is then of an epoch that is over.
void Neighbours::check_halts() {
  for (const auto& [rank, halt] : halts_) {
    if (!halt.for_good && halt.epoch != group_.view().epoch) continue;
    for (std::size_t table = 0; table < std::min(halt.operations.size(), operations_.size()); ++table) {
      if (halt.operations[table] == 0 || operations_[table] <= halt.operations[table]) continue;
      if (halt.for_good || is_broken_) return break_ring();
      role_.abort(running_error(
          "worker {} went to a cut while {} went on; on a ring all must take the same steps, so use bsp if they cannot",
          rank, role_.name()));
    }
  }
}

}  // namespace paceline
