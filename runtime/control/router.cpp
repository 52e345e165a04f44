#include "runtime/control/router.hpp"

#include <algorithm>

namespace paceline {

namespace {

// Any other must not be made twice, or is part of a task that is set again.
bool may_be_repeated(const Identity& callee, const Request& request) {
  return callee.kind == RoleKind::coordinator || std::holds_alternative<Piece>(request) ||
         (callee.kind == RoleKind::worker && std::holds_alternative<Unpin>(request));
}

}  // namespace

Router::Router(Role& role, Hooks hooks)
    : role_(role), hooks_(std::move(hooks)), coordinator_(role, RoleKind::worker, [this] {
        send_waiting();
        hooks_.on_rejoin();
      }) {}

std::string Router::name_of(std::uint32_t partition) const {
  const auto link = links_.find(partition);
  if (link == links_.end()) return "a shard";
  const auto name = Identity{RoleKind::shard, link->second->shard, placement_.shard_threads}.name();
  return fmt::format("{} ({})", name, coordinator_.dialable(placement_.shards.at(link->second->shard)));
}

std::optional<Identity> Router::near_backup_of(std::uint32_t partition) const {
  const auto far = links_.find(partition);
  if (far == links_.end() || far->second->peer == nullptr) return std::nullopt;
  const LinkInfo& info = far->second->peer->link().info();
  if (!info.is_remote || info.transport != Transport::tcp) return std::nullopt;
  const auto backup = placement_.partitions.at(partition).backup;
  for (const auto& [its_own, link] : links_) {
    if (link->shard == backup && link->peer != nullptr && link->is_ready && !link->peer->link().info().is_remote)
      return Identity{RoleKind::shard, its_own};
  }
  return std::nullopt;
}

void Router::on_placement(Placement placement) {
  placement_ = std::move(placement);
  if (wants_links_) follow_placement();
}

void Router::follow_placement() {
  for (auto entry = links_.begin(); entry != links_.end();) {
    if (!placement_.partitions.contains(entry->first)) drop(entry->first, *entry->second);
    entry = entry->second->is_moot ? links_.erase(entry) : std::next(entry);
  }
  for (const auto& [partition, copies] : placement_.partitions) {
    auto& link = links_[partition];
    if (link && link->shard == copies.primary) continue;
    const auto last = std::exchange(link, std::make_shared<PrimaryLink>(PrimaryLink{copies.primary}));
    if (last) {
      link->last = last->peer != nullptr ? last->peer->weak() : last->last;
      drop(partition, *last);
      link->out_since = last->out_since;
    }
    role_.spawn(link_to(partition, link));
  }
}

void Router::drop(std::uint32_t partition, PrimaryLink& link) {
  link.is_moot = true;
  Peer* peer = std::exchange(link.peer, nullptr);
  if (peer == nullptr) return;
  if (!link.out_since) link.out_since = role_.age() - std::chrono::duration_cast<Microseconds>(peer->silent_for());
  peer->cut(running_error("another shard has its partition"));
  if (link.is_ready && partitions_.contains(partition)) {
    shards_[partition - partitions_.first] = nullptr;
    hooks_.on_shard_lost(partition - partitions_.first, peer->link().info().transport == Transport::shm);
  }
  give_up(peer);
}

// The last link must have given every transfer back before one is made again.
awaitable<void> Router::link_to(std::uint32_t partition, std::shared_ptr<PrimaryLink> link) {
  if (const auto peer = link->last.lock()) co_await peer->link().close();
  if (link->is_moot) co_return;
  const Identity shard{RoleKind::shard, link->shard, placement_.shard_threads};
  try {
    link->peer =
        co_await role_.reach(shard, coordinator_.dialable(placement_.shards.at(link->shard)), role_.options().transport,
                             2 * role_.options().timeouts.silence, [&link] { return link->is_moot; });
  } catch (const Error& error) {
    if (!is_reaching_) throw;
    dial_failure_ = error;
  }
  if (link->peer == nullptr) co_return;
  link->peer->partition = partition;
  Hello hello = role_.hello();
  hello.partition = partition;
  link->peer->send(hello);
  const auto greeting = std::make_shared<Pending>(Pending{{RoleKind::shard, partition}, link->peer});
  pending_[{new_id(), partition}] = greeting;
  link->peer->send(Call{calls_, epoch_, {}, Probe()});
  co_await role_.until([&] { return greeting->reply || link->is_moot || role_.ending(); });
  if (link->is_moot || role_.ending()) co_return;
  link->is_ready = true;
  if (partitions_.contains(partition)) {
    shards_[partition - partitions_.first] = link->peer;
    hooks_.on_shard_linked(partition - partitions_.first);
  }
  send_waiting();
  const auto out_since = std::exchange(link->out_since, std::nullopt);
  if (!out_since) co_return;
  const Duration stall = role_.age() - *out_since;
  longest_stall_ = std::max(longest_stall_, stall);
  if (workers_.empty() || workers_.front().value != role_.options().rank) co_return;
  const auto line =
      fmt::format("partition {} is served by {} after a stall of {:.2f} s", partition, shard.name(), seconds(stall));
  role_.events().record(EventLog::Mark{role_.age(), line});
  role_.log(Severity::info, line);
}

awaitable<void> Router::reach_shards(PartitionRange range) {
  wants_links_ = is_reaching_ = true;
  follow_placement();
  const auto is_ready = [](const auto& entry) { return entry.second->is_ready; };
  co_await role_.wait_for([&] { return dial_failure_ || std::ranges::all_of(links_, is_ready); },
                          "its links to the shards");
  is_reaching_ = false;
  if (dial_failure_) throw Error(*dial_failure_);
  if (std::exchange(partitions_, range) == range) co_return;
  shards_.clear();
  for (std::uint32_t at = 0; at < range.count; ++at) {
    if (!links_.contains(range.first + at))
      throw running_error("the coordinator announced a partition that is nowhere");
    shards_.push_back(links_[range.first + at]->peer);
  }
  role_.log_transports({shards_.begin(), shards_.end()});
}

awaitable<void> Router::flush_shards() {
  std::vector<Ticket> probes;
  for (const Peer* shard : shards_) {
    if (shard != nullptr) probes.push_back(start(Identity{RoleKind::shard, shard->partition}, Probe()));
  }
  for (const Ticket& probe : probes) co_await wait(probe);
}

void Router::tell_shards(const Control& message) {
  std::vector<Peer*> peers;
  peers.reserve(links_.size());
  for (const auto& [partition, link] : links_) peers.push_back(link->is_ready ? link->peer : nullptr);
  send_to_all(peers, message);
}

// RDMA networks lose nothing, and within a host there is no switch. The first group of probes gets TCP up to speed and
// uses up any burst that a shaper allows. The faster of the other two counts, so that one hiccup does not.
awaitable<std::optional<LinkSpeed>> Router::time_a_link() try {
  constexpr std::size_t group = 4;
  constexpr std::size_t probe_bytes = std::size_t{128} << 10;
  const auto found = std::ranges::find_if(shards_, [](const Peer* peer) {
    const LinkInfo& info = peer->link().info();
    return info.transport == Transport::tcp && info.is_remote;
  });
  if (found == shards_.end()) co_return std::nullopt;
  const Identity shard{RoleKind::shard, (*found)->partition};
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
  const auto quickest = std::min(ends[1] - ends[0], ends[2] - ends[1]);
  const double speed = group * probe_bytes / std::max(seconds(quickest), 1e-6);
  const bool is_lower_bound = quickest < 2 * round_trip;
  role_.log(
      Severity::info,
      fmt::format("the link from {} to {} carries {} {:.0f} Mbit/s, with a round trip of {:.1f} ms", role_.name(),
                  name_of(shard.rank), is_lower_bound ? "at least" : "about", speed * 8e-6, seconds(round_trip) * 1e3));
  co_return LinkSpeed{speed, seconds(round_trip), is_lower_bound};
} catch (const PeerLost&) {
  co_return std::nullopt;
}

// Calls to workers take the shards in turn, so that a broadcast uses all their links. A pin that outlived its Unpin,
// which came first, would keep a worker from leaving, so those two share a way.
Peer* Router::way_to(const Identity& callee, const Request& request) {
  if (callee.kind == RoleKind::shard) {
    const auto link = links_.find(callee.rank);
    return link != links_.end() && link->second->is_ready ? link->second->peer : nullptr;
  }
  const bool is_about_pin = std::holds_alternative<PinRequest>(request) || std::holds_alternative<Unpin>(request);
  Peer* relay = callee.kind == RoleKind::worker && !is_about_pin && !shards_.empty()
                    ? shards_[(role_.options().rank + relayed_++) % shards_.size()]
                    : nullptr;
  return relay != nullptr ? relay : coordinator_.peer();
}

std::vector<Router::Ticket> Router::start(const std::vector<Identity>& callees, Request request) {
  Peer* link = way_to(callees.front(), request);
  Call call{new_id(), epoch_, {}, std::move(request)};
  const bool is_kept = link == nullptr || may_be_repeated(callees.front(), call.request);
  const auto kept = is_kept ? std::make_shared<const Call>(call) : nullptr;
  std::vector<Ticket> tickets;
  for (const Identity& callee : callees) {
    const bool is_worker = callee.kind == RoleKind::worker;
    const bool is_lost = is_worker ? !std::ranges::binary_search(workers_, Rank{callee.rank})
                                   : callee.kind == RoleKind::shard && !links_.contains(callee.rank);
    tickets.push_back(std::make_shared<Pending>(Pending{callee, link, kept, std::nullopt, is_lost}));
    if (!is_lost) pending_[{call.id, callee.rank}] = tickets.back();
    if (is_worker) call.workers.push_back(Rank{callee.rank});
  }
  if (link != nullptr && !role_.ending()) link->send(std::move(call));
  return tickets;
}

void Router::send_waiting() {
  for (const auto& [key, pending] : pending_) {
    if (pending->link != nullptr || role_.ending()) continue;
    Peer* link = way_to(pending->callee, pending->call->request);
    if (link == nullptr) continue;
    pending->link = link;
    Call call = *pending->call;
    if (pending->callee.kind == RoleKind::worker) call.workers = {Rank{pending->callee.rank}};
    link->send(std::move(call));
  }
}

awaitable<void> Router::wait(const Ticket& ticket) {
  const Identity& callee = ticket->callee;
  return role_.wait_for([this, ticket] { return ticket->reply || ticket->is_lost || role_.ending(); },
                        callee.kind == RoleKind::shard ? name_of(callee.rank) : callee.name());
}

awaitable<Reply> Router::finish(Ticket ticket) {
  const Identity& callee = ticket->callee;
  const auto name = callee.kind == RoleKind::shard ? name_of(callee.rank) : callee.name();
  co_await wait(ticket);
  if (!ticket->reply && role_.ending()) throw input_error("{} has left its job", role_.name());
  if (!ticket->reply || ticket->reply->is_lost) throw PeerLost(fmt::format("{} or the way to it is lost", name));
  if (!ticket->reply->error.empty()) throw running_error("{}: {}", name, ticket->reply->error);
  co_return std::move(*ticket->reply);
}

void Router::on_reply(const Peer& peer, Reply reply) {
  const auto call = pending_.extract({reply.id, reply.worker ? reply.worker->value : peer.partition});
  if (!call) return;
  call.mapped()->reply = std::move(reply);
  call.mapped()->call.reset();
}

// Of the calls that go by `link`, and those to workers that are gone.
void Router::give_up(const Peer* link) {
  has_lost_a_relay_ |= link != nullptr;
  std::erase_if(pending_, [&](const auto& entry) {
    Pending& call = *entry.second;
    const bool is_gone = call.callee.kind == RoleKind::worker
                             ? !std::ranges::binary_search(workers_, Rank{call.callee.rank})
                             : call.callee.kind == RoleKind::shard && !placement_.partitions.contains(call.callee.rank);
    const bool is_cut = link != nullptr && call.link == link;
    if (is_cut) call.link = nullptr;
    return call.is_lost = is_gone || (is_cut && !(call.call && may_be_repeated(call.callee, call.call->request)));
  });
  if (link != nullptr) send_waiting();
}

void Router::on_view(const View& view) {
  epoch_ = view.epoch;
  workers_ = view.members;
  has_lost_a_relay_ = false;
  give_up(nullptr);
}

void Router::on_workers_gone(std::vector<Rank> ranks) {
  std::ranges::sort(ranks);
  std::erase_if(workers_, [&](Rank rank) { return std::ranges::binary_search(ranks, rank); });
  give_up(nullptr);
}

void Router::on_link_lost(Peer& peer, const Error& error) {
  if (&peer == coordinator_.peer()) {
    coordinator_.on_lost(error);
    return give_up(&peer);
  }
  const auto link = links_.find(peer.partition);
  if (link == links_.end() || link->second->peer != &peer) return;
  link->second->failure = error;
  if (!link->second->out_since)
    link->second->out_since = role_.age() - std::chrono::duration_cast<Microseconds>(peer.silent_for());
}

// The time of an election does not count.
void Router::on_tick(Duration elapsed) {
  coordinator_.on_tick(elapsed);
  for (const auto& [partition, link] : links_) {
    if (!link->failure || coordinator_.peer() == nullptr) continue;
    link->failed_for += elapsed;
    if (link->failed_for > 2 * role_.options().timeouts.silence) role_.drop_out(*link->failure);
  }
}

}  // namespace paceline
