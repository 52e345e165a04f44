#include "runtime/collective/host_peers.hpp"

#include <algorithm>

namespace paceline {

Transport HostPeers::transport() const {
  return role_.options().transport == Transport::tcp ? Transport::tcp : Transport::automatic;
}

void HostPeers::listen() {
  if (!slot_) slot_ = {role_.environment().host, role_.listen(Address{"127.0.0.1"}, transport())};
}

// The higher rank dials.
awaitable<void> HostPeers::connect() {
  on_host_.clear();
  for (const auto& [rank, slot] : view_.hosts) {
    if (!slot_ || slot.host != slot_->host) continue;
    on_host_.push_back(rank);
    if (rank.value < role_.options().rank && peer(rank) == nullptr) co_await dial(rank, slot.address);
  }
}

awaitable<void> HostPeers::dial(Rank rank, std::string address) try {
  const Identity identity{RoleKind::worker, rank.value};
  Peer* link = co_await role_.reach(identity, address, transport(), {}, [] { return false; });
  if (link == nullptr) co_return;
  Hello greeting = role_.hello();
  greeting.shares_host = true;
  link->send(greeting);
  peers_[rank] = link;
  awaited_ = rank;
  co_await role_.until([&] { return awaited_ != rank || peer(rank) == nullptr || role_.ending(); });
} catch (const Error& error) {
  if (role_.failure()) throw;
  role_.log(Severity::warning, fmt::format("{}, so the workers of this host push singly", error.what()));
}

void HostPeers::on_hello(Peer& stranger, const Hello& hello) {
  if (hello.job != role_.options().job || !slot_) throw out_of_turn();
  drop(Rank{hello.rank});
  stranger.identify({RoleKind::worker, hello.rank}, stranger.link().info().remote_host);
  peers_[Rank{hello.rank}] = &stranger;
  stranger.send(ViewSeen{view_.epoch});
}

void HostPeers::begin_epoch() {
  const auto before = std::exchange(members_, {});
  std::ranges::set_intersection(on_host_, view_.members, std::back_inserter(members_));
  if (members_.size() < 2) members_.clear();
  const auto is_missing = [this](Rank rank) { return rank.value != role_.options().rank && peer(rank) == nullptr; };
  if (std::ranges::any_of(members_, is_missing)) break_up();
  if (members_ == before || members_.empty() || members_.front().value != role_.options().rank) return;
  role_.log(Severity::info, fmt::format("{} and {} more on its host sum their gradients before those leave it",
                                        role_.name(), members_.size() - 1));
}

void HostPeers::break_up() {
  if (is_broken_in(view_.epoch)) return;
  broken_in_ = view_.epoch;
  for (const auto& [rank, link] : peers_) link->send(Halt{view_.epoch});
  on_broken_();
}

// A Halt may be of an epoch whose view has yet to come. Its sender may lack a link to a third, so it is passed on.
void HostPeers::on_message(Peer& from, const Control& message) {
  if (std::holds_alternative<ViewSeen>(message) && awaited_ == Rank{from.rank()}) return awaited_.reset();
  const auto* halt = std::get_if<Halt>(&message);
  if (halt == nullptr) throw out_of_turn();
  if (is_broken_in(halt->epoch)) return;
  broken_in_ = halt->epoch;
  for (const auto& [rank, link] : peers_) link->send(*halt);
  on_broken_();
}

void HostPeers::drop(Rank rank) {
  const auto entry = peers_.extract(rank);
  if (!entry) return;
  entry.mapped()->cut(running_error("the link is of no more use"));
  if (std::ranges::binary_search(members_, rank)) break_up();
}

}  // namespace paceline
