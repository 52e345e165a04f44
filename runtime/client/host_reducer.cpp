#include "runtime/client/host_reducer.hpp"

#include <algorithm>

#include "runtime/client/worker_role.hpp"

namespace paceline {

// A residual would hold the gradients of a whole host, die with its carrier, and count a dropped round twice.
bool HostReducer::suits(const Plan& plan) {
  const Consistency& mode = plan.consistency;
  return std::holds_alternative<Mean>(plan.rule) && mode.in_rounds && mode.staleness == 0U && !mode.on_ring &&
         !is_compressed(plan);
}

// A lend waits for its inbox, so that is open even if this worker never takes a step.
void HostReducer::begin_epoch() {
  if (peers_.members().empty() || !suits(table_.spec().plan)) return;
  const auto& chunks = table_.layout().chunks;
  const auto size = peers_.members().size();
  std::erase_if(with_inbox_, [](const auto& peer) { return peer.expired(); });
  // However many shards the table is later cut for.
  const auto most_bytes = round_up(table_.spec().chunk_bytes, block_floats(Codec::top_k) * sizeof(float));
  for (const Rank rank : peers_.members()) {
    Peer* peer = peers_.peer(rank);
    if (peer == nullptr || std::ranges::count(with_inbox_, peer, [](const auto& one) { return one.lock().get(); }) > 0)
      continue;
    with_inbox_.push_back(peer->weak());
    const bool is_in_place = peer->link().info().transport == Transport::shm;
    peer->link().open_inbox(lane_of_table(table_.index()),
                            {is_in_place ? max_slots : widest_network_window, most_bytes});
  }
  states_.resize(chunks.size());
  for (ChunkState& state : states_) state.transfers.resize(size);
  unsent_.set_capacity(chunks.size());
  slot_bytes_ = round_up(largest_bytes(chunks), 64);
  const auto bytes = slot_bytes_ * (round_up(chunks.size(), size) / size);
  if (!sums_ || sums_->span().bytes < bytes) sums_ = Arena::allocate(bytes, Sharing::read);
  for (Peer* shard : table_.role().shards()) {
    if (shard != nullptr) shard->link().prepare(*sums_);
  }
}

bool HostReducer::begin(Shards& shards) {
  if (!peers_.is_whole() || !suits(table_.spec().plan) || !pushes(table_.request().operation)) return false;
  if (table_.request().operation == Operation::push) peers_.break_up();  // It would have no result to share.
  // The host never sees a chunk that goes straight from the GPU to a card.
  for (std::size_t chunk = 0; chunk < states_.size(); ++chunk) {
    const LocalSpan gradient = table_.chunk_gradient(chunk);
    if (gradient.arena->on_host(gradient).data != gradient.data) peers_.break_up();
  }
  shards_ = &shards;
  for (ChunkState& state : states_) {
    state.way = ChunkState::Way::single;
    state.has_result = false;
  }
  return peers_.is_whole();
}

LocalSpan HostReducer::sum_of(std::uint32_t chunk) const {
  return sums_->span().subspan(chunk / peers_.members().size() * slot_bytes_, table_.layout().chunks[chunk].bytes());
}

HostReducer::Message HostReducer::message_for(std::uint32_t chunk) const {
  const ChunkRequest& request = table_.request();
  return {request.epoch, ChunkId{chunk}, request.clock, request.samples, states_[chunk].used};
}

void HostReducer::on_ready(std::uint32_t chunk, std::uint64_t used) {
  ChunkState& state = states_[chunk];
  state.used = used;
  if (Peer* carrier = peers_.peer(carrier_of(chunk)); carrier != nullptr && peers_.is_whole()) {
    state.way = ChunkState::Way::lent;
    table_.lend(*carrier, message_for(chunk), used != 0 ? table_.chunk_gradient(chunk) : LocalSpan{},
                state.transfers.front());
  }
  unsent_.push_back(chunk);
  push_in_order();
}

// A chunk that waits for its parts holds the later ones back, since all workers must push in one order.
void HostReducer::push_in_order() {
  for (; !unsent_.empty() && !table_.role().ending(); unsent_.pop_front()) {
    const auto chunk = unsent_.front();
    ChunkRequest request = table_.request();
    if (states_[chunk].way == ChunkState::Way::lent) {
      request.operation = Operation::push;
      request.samples = 0;
      request.is_carried = 1;
      request.carrier = static_cast<std::uint16_t>(carrier_of(chunk).value);
      shards_->request(chunk, request, {});
      continue;
    }
    request.used = states_[chunk].used;
    if (!peers_.is_whole()) {
      shards_->request(chunk, request, table_.chunk_gradient(chunk));
    } else if (!push_sum(chunk, request)) {
      return;
    }
  }
}

bool HostReducer::push_sum(std::uint32_t chunk, ChunkRequest request) {
  const Chunk& layout = table_.layout().chunks[chunk];
  const auto floats = [](std::span<const std::byte> bytes) { return reinterpret_cast<const float*>(bytes.data()); };
  contributions_.clear();
  for (const Rank rank : peers_.members()) {
    if (rank == carrier_of(chunk)) {
      contributions_.push_back({rank, floats(table_.chunk_gradient(chunk).view()), request.used, request.samples});
      continue;
    }
    if (parts_[rank].empty()) return false;
    const auto& [message, gradient] = parts_[rank].front();
    if (std::tuple(message.epoch, message.chunk.value, message.clock) !=
            std::tuple(request.epoch, chunk, request.clock) ||
        gradient.bytes().size() != (message.used != 0 ? layout.bytes() : 0) || message.samples > max_push_samples ||
        (message.used != 0 && message.samples == 0)) {
      table_.role().abort(running_error("worker {} is out of step with {}", rank.value, table_.role().name()));
      return false;
    }
    contributions_.push_back({rank, floats(gradient.bytes()), message.used, message.samples});
  }
  const LocalSpan place = sum_of(chunk);
  const Contribution all =
      sum(layout, table_.spec().plan.rule, contributions_, reinterpret_cast<float*>(place.data), terms_);
  for (const Rank rank : peers_.members()) {
    if (rank != carrier_of(chunk)) parts_[rank].pop_front();
  }
  states_[chunk].way = ChunkState::Way::summed;
  request.used = all.used;
  request.samples = all.samples;
  request.is_sum = 1;
  states_[chunk].near_backup = router_.near_backup_of(partition_of(chunk));
  if (states_[chunk].near_backup) request.operation = Operation::push;
  request.carrier = static_cast<std::uint16_t>(peers_.members().front().value);
  shards_->request(chunk, request, place);
  return true;
}

void HostReducer::on_reply(std::uint32_t chunk, const WorkerTable::Outcome& outcome,
                           std::span<const std::byte> weights) {
  ChunkState& state = states_[chunk];
  if (state.way == ChunkState::Way::lent && !outcome.dropped) {
    state.outcome = outcome;
    return conclude(chunk);
  }
  if (const auto backup = std::exchange(state.near_backup, std::nullopt); backup && !outcome.dropped)
    return table_.role().spawn(read_from_backup(chunk, *backup, outcome));
  if (state.way == ChunkState::Way::summed && !outcome.dropped && peers_.is_whole()) share(chunk, weights);
  state.way = ChunkState::Way::single;
  table_.chunk_done(chunk, outcome);
}

awaitable<void> HostReducer::read_from_backup(std::uint32_t chunk, Identity shard, WorkerTable::Outcome outcome) {
  const BackupRead wanted{partition_of(chunk), static_cast<std::uint32_t>(table_.index()), ChunkId{chunk},
                          table_.request().clock + 1};
  const auto ticket = router_.start(shard, wanted);
  co_await router_.wait(ticket);
  if (table_.role().ending()) co_return;
  const auto weights = table_.chunk_weights(chunk).view();
  const auto& reply = ticket->reply;
  if (!reply || reply->texts.empty() || reply->texts[0].size() != weights.size()) co_return pull(chunk);
  std::ranges::copy(std::as_bytes(std::span(reply->texts[0])), weights.begin());
  table_.chunk_changed(chunk);
  on_reply(chunk, outcome, weights);
}

// The round is applied, and none can follow without this worker. So the primary still has its result.
void HostReducer::pull(std::uint32_t chunk) {
  ChunkRequest request = table_.request();
  request.operation = Operation::pull;
  request.clock = request.clock + 1;
  shards_->request(chunk, request, {});
}

// From a copy, since a peer could find the weights renewed under it after a failover.
void HostReducer::share(std::uint32_t chunk, std::span<const std::byte> weights) {
  std::ranges::copy(weights, sum_of(chunk).data);
  Message message = message_for(chunk);
  message.is_result = 1;
  for (std::size_t place = 0; place < peers_.members().size(); ++place) {
    Peer* peer = peers_.peer(peers_.members()[place]);
    if (peer != nullptr) table_.lend(*peer, message, sum_of(chunk), states_[chunk].transfers[place]);
  }
}

void HostReducer::conclude(std::uint32_t chunk) {
  ChunkState& state = states_[chunk];
  if (!state.outcome || (!state.has_result && peers_.is_whole())) return;
  const auto outcome = *state.outcome;
  state.outcome.reset();
  state.way = ChunkState::Way::single;
  state.has_result ? table_.chunk_done(chunk, outcome) : pull(chunk);
}

void HostReducer::on_message(Peer& peer, const Header& header, Lease lease) {
  const auto message = header.as<Message>();
  if (peers_.is_broken_in(message.epoch)) return;
  if (message.is_result != 0) return take_result(message, lease.bytes());
  auto& parts = parts_[Rank{peer.rank()}];
  parts.set_capacity(max_slots);
  parts.push_back({message, std::move(lease)});
  push_in_order();
}

void HostReducer::take_result(const Message& message, std::span<const std::byte> weights) {
  const auto chunk = message.chunk.value;
  if (chunk >= states_.size() || states_[chunk].way != ChunkState::Way::lent ||
      message.clock != table_.request().clock || weights.size() != table_.chunk_weights(chunk).bytes ||
      std::exchange(states_[chunk].has_result, true)) {
    throw out_of_turn();
  }
  std::ranges::copy(weights, table_.chunk_weights(chunk).data);
  table_.chunk_changed(chunk);
  conclude(chunk);
}

void HostReducer::on_broken() {
  for (auto& [rank, parts] : parts_) {
    while (!parts.empty() && peers_.is_broken_in(parts.front().message.epoch)) parts.pop_front();
  }
  if (table_.role().ending()) return;
  push_in_order();
  for (std::uint32_t chunk = 0; chunk < states_.size(); ++chunk) conclude(chunk);
}

}  // namespace paceline
