#include "runtime/control/router.hpp"

#include <algorithm>

namespace paceline {

awaitable<void> Router::reach_coordinator() {
  const Identity identity{RoleKind::coordinator};
  coordinator_ =
      co_await role_.reach(identity, role_.options().coordinator, Transport::tcp, role_.options().timeouts.join);
  coordinator_->send(role_.hello());
}

std::string Router::dialable(const std::string& address) const {
  Address parsed = Address::parse(address);
  if (parsed.is_wildcard()) parsed.host = coordinator_->link().info().remote_host;
  return parsed.text();
}

awaitable<void> Router::reach_shards(const View& view) {
  shards_.resize(view.shards.size());
  std::vector<Ticket> greetings;
  for (std::uint32_t rank = 0; rank < shards_.size(); ++rank) {
    if (shards_[rank] != nullptr) continue;
    const Identity identity{RoleKind::shard, rank, view.shard_threads};
    shards_[rank] =
        co_await role_.reach(identity, dialable(view.shards[rank]), role_.options().transport,
                             role_.options().timeouts.silence, [this, rank] { return lost_shards_.contains(rank); });
    if (lost_shards_.contains(rank)) on_shard_lost(rank);
    if (shards_[rank] != nullptr) shards_[rank]->send(role_.hello());
    greetings.push_back(start(identity, Probe()));
  }
  for (const Ticket& greeting : greetings) co_await wait(greeting);
  std::vector<const Peer*> reached;
  for (const Ticket& greeting : greetings) {
    if (const Peer* shard = shards_[greeting->callee.rank]) reached.push_back(shard);
  }
  role_.log_transports(reached);
}

// RDMA networks lose nothing, and within a host there is no switch. The first group of probes gets TCP up to speed and
// uses up any burst that a shaper allows. The faster of the other two counts, so that one hiccup does not.
awaitable<std::optional<LinkSpeed>> Router::time_a_link() {
  constexpr std::size_t group = 4;
  constexpr std::size_t probe_bytes = std::size_t{128} << 10;
  const auto found = std::ranges::find_if(shards_, [](const Peer* peer) {
    const LinkInfo& info = peer->link().info();
    return info.transport == Transport::tcp && info.local_host != info.remote_host;
  });
  if (found == shards_.end()) co_return std::nullopt;
  const Identity shard{RoleKind::shard, (*found)->rank()};
  auto round_trip = Microseconds::max();
  for (std::size_t ping = 0; ping < group; ++ping) {
    const auto began = role_.age();
    co_await finish(start(shard, Probe()));
    round_trip = std::min(round_trip, role_.age() - began);
  }
  std::array<Ticket, 3 * group> probes;
  for (Ticket& probe : probes) probe = start(shard, Probe{std::string(probe_bytes, '\0')});
  std::array<Microseconds, 3> ends{};
  for (std::size_t at = 0; at < ends.size(); ++at) {
    co_await finish(probes[(at + 1) * group - 1]);
    ends[at] = role_.age();
  }
  const double speed = group * probe_bytes / std::max(seconds(std::min(ends[1] - ends[0], ends[2] - ends[1])), 1e-6);
  role_.log(Severity::info, fmt::format("the link from {} to {} carries about {:.0f} Mbit/s", role_.name(),
                                        (*found)->name(), speed * 8e-6));
  co_return LinkSpeed{speed, seconds(round_trip)};
}

// Calls to workers take the shards in turn, so that a broadcast uses all their links. Until the first barrier, a shard
// may not know every worker.
Peer* Router::link_to(const Identity& callee) {
  if (callee.kind == RoleKind::shard) return shards_.at(callee.rank);
  Peer* relay = callee.kind == RoleKind::worker && !shards_.empty() && epoch_ > Epoch{1}
                    ? shards_[(role_.options().rank + relayed_++) % shards_.size()]
                    : nullptr;
  return relay != nullptr ? relay : coordinator_;
}

std::vector<Router::Ticket> Router::start(const std::vector<Identity>& callees, Request request) {
  Call call{new_id(), epoch_, {}, std::move(request)};
  std::vector<Ticket> tickets;
  // A pin that outlived its Unpin, which was lost or came first, would keep a worker from leaving.
  const bool is_vital = callees.front().kind == RoleKind::worker && (std::holds_alternative<PinRequest>(call.request) ||
                                                                     std::holds_alternative<Unpin>(call.request));
  Peer* link = is_vital ? coordinator_ : link_to(callees.front());
  for (const Identity& callee : callees) {
    const bool is_worker = callee.kind == RoleKind::worker;
    const bool is_lost = link == nullptr || (is_worker && !std::ranges::binary_search(workers_, Rank{callee.rank}));
    tickets.push_back(std::make_shared<Pending>(Pending{callee, link, std::nullopt, is_lost}));
    if (!is_lost) pending_[{call.id, callee.rank}] = tickets.back();
    if (is_worker) call.workers.push_back(Rank{callee.rank});
  }
  if (link != nullptr && !role_.ending()) link->send(std::move(call));
  return tickets;
}

awaitable<void> Router::wait(const Ticket& ticket) {
  return role_.wait_for([this, ticket] { return ticket->reply || ticket->is_lost || role_.ending(); },
                        ticket->callee.name());
}

awaitable<Reply> Router::finish(Ticket ticket) {
  co_await wait(ticket);
  if (!ticket->reply && role_.ending()) throw input_error("{} has left its job", role_.name());
  if (!ticket->reply) throw PeerLost(fmt::format("{} or the way to it is lost", ticket->callee.name()));
  if (!ticket->reply->error.empty()) throw running_error("{}: {}", ticket->callee.name(), ticket->reply->error);
  co_return std::move(*ticket->reply);
}

void Router::on_reply(const Peer& peer, Reply reply) {
  const auto call = pending_.extract({reply.id, reply.worker ? reply.worker->value : peer.rank()});
  if (call) call.mapped()->reply = std::move(reply);
}

// The calls that go by `link`, and those to workers that are gone.
void Router::give_up(const Peer* link) {
  std::erase_if(pending_, [&](const auto& entry) {
    Pending& call = *entry.second;
    const bool is_gone =
        call.callee.kind == RoleKind::worker && !std::ranges::binary_search(workers_, Rank{call.callee.rank});
    return call.is_lost = is_gone || call.link == link;
  });
}

void Router::on_view(const View& view) {
  epoch_ = view.epoch;
  workers_ = view.members;
  lost_shards_.clear();
  give_up(nullptr);
}

void Router::on_workers_gone(std::vector<Rank> ranks) {
  std::ranges::sort(ranks);
  std::erase_if(workers_, [&](Rank rank) { return std::ranges::binary_search(ranks, rank); });
  give_up(nullptr);
}

bool Router::on_shard_lost(std::uint32_t shard) {
  lost_shards_.insert(shard);
  lost_link_.reset();
  Peer* peer = shard < shards_.size() ? std::exchange(shards_[shard], nullptr) : nullptr;
  if (peer == nullptr) return false;
  give_up(peer);
  peer->dismiss();
  peer->link().fail(running_error("it is to be replaced"));
  return true;
}

void Router::on_link_lost(const Error& error) {
  if (!lost_link_) std::tie(lost_link_, lost_link_for_) = std::pair(error, Duration());
}

void Router::on_tick(Duration elapsed) {
  lost_link_for_ += elapsed;
  if (lost_link_ && lost_link_for_ > 2 * role_.options().timeouts.silence) role_.drop_out(*lost_link_);
}

}  // namespace paceline
