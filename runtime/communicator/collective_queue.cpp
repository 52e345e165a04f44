#include "runtime/communicator/collective_queue.hpp"

#include <algorithm>
#include <numeric>

namespace paceline::communication {
namespace {

constexpr std::size_t kept_scratch_bytes = std::size_t{64} << 20;
// A copy of this size takes ten times as long as starting a thread for it, and would hold the links up.
constexpr std::size_t least_copy_beside_bytes = std::size_t{4} << 20;
constexpr std::array phases{Connection::first_phase, Connection::second_phase};

}  // namespace

void CollectiveQueue::advance() {
  while (!queue_.empty()) {
    if (!std::exchange(has_begun_, true)) begin(*queue_.front());
    if (!step(*queue_.front())) return;
    if (own_copy_.valid()) own_copy_.get();
    if (++stage_ < stages_.size()) {
      begin_stage(*queue_.front());
      continue;
    }
    const RequestPointer request = std::move(queue_.front());
    queue_.pop_front();
    has_begun_ = false;
    ++number_;
    for (auto* scratch : {&transfers_.scratch, &stage_scratch_}) {
      if (scratch->capacity() > kept_scratch_bytes) *scratch = std::vector<std::byte>();
    }
    request->on_done(*request);
  }
}

void CollectiveQueue::begin(const Request& request) {
  stages_ = stages_of(request, members_.rank, members_.grid, stage_scratch_);
  stage_ = 0;
  ranks_.resize(members_.size());
  std::iota(ranks_.begin(), ranks_.end(), 0);
  begin_stage(request);
}

void CollectiveQueue::begin_stage(const Request& request) {
  if (!stages_.empty()) ranks_ = stages_[stage_].ranks;
  const auto size = static_cast<std::uint32_t>(ranks_.size());
  place_ = static_cast<std::uint32_t>(std::ranges::find(ranks_, members_.rank) - ranks_.begin());
  plan_transfers(stages_.empty() ? request : stages_[stage_].request, place_, size, transfers_);
  reduced_bytes_ = 0;
  const auto envelope = [&](ByteSpan bytes) { return Envelope{number_, request.signature, bytes.size()}; };
  others_.clear();
  for (std::uint32_t ahead = 1; ahead < size; ++ahead) {
    const auto place = (place_ + ahead) % size;
    const auto other = others_.emplace_back(ranks_[place]);
    const auto& with = transfers_.ranks[place];
    Channel& first = channel(other, Connection::first_phase);
    Channel& second = channel(other, Connection::second_phase);
    first.begin_send(envelope(with.send), with.send);
    first.begin_receive(envelope(with.receive), transfers_.reduced ? nullptr : with.receive.data());
    if (with.gets_relay && !transfers_.relayed.empty()) second.begin_send(envelope({}), transfers_.relayed);
    if (!with.second_receive.empty()) second.begin_receive(envelope(with.second_receive), with.second_receive.data());
    first.send_pieces();
  }
  const auto& own = transfers_.ranks[place_];
  if ((!transfers_.reduced || others_.empty()) && own.send.data() != own.receive.data()) {
    const auto copy = [own] { std::ranges::copy(own.send, own.receive.data()); };
    if (own.send.size() < least_copy_beside_bytes) return copy();
    own_copy_ = std::async(copy);
  }
}

bool CollectiveQueue::step(const Request& request) {
  for (const auto other : others_) {
    if (!transfers_.reduced) channel(other, Connection::first_phase).take_pieces();
    channel(other, Connection::second_phase).take_pieces();
  }
  const auto send = [&] {
    const bool has_root = request.kind == Request::Kind::broadcast && request.root != members_.rank;
    const auto ready = has_root ? channel(request.root, Connection::first_phase).received_bytes() : reduced_bytes_;
    for (const auto other : others_) {
      channel(other, Connection::second_phase).send_pieces(ready);
      channel(other, Connection::first_phase).send_pieces();
    }
  };
  while (transfers_.reduced && reduce_piece(request)) send();  // While the result is in the cache.
  send();

  bool is_done = true;
  for (const auto other : others_) {
    check_call_of(other, request);
    if (const auto& loss = members_.connections[other]->loss; loss && needs(other)) {
      if (loss->kind() == Error::Kind::input) throw Error(*loss);
      throw running_error("rank {} cannot finish {}: {}", members_.global_ranks[members_.rank], request.call,
                          loss->what());
    }
    for (const auto phase : phases) {
      is_done &= !channel(other, phase).is_sending() && !channel(other, phase).is_receiving();
    }
  }
  return is_done;
}

bool CollectiveQueue::reduce_piece(const Request& request) {
  const auto has_piece = [&](auto other) { return channel(other, Connection::first_phase).has_expected_piece(); };
  if (others_.empty() || !std::ranges::all_of(others_, has_piece)) return false;
  operands_.clear();
  for (const auto rank : ranks_) {
    operands_.push_back(rank == members_.rank ? transfers_.ranks[place_].send.data() + reduced_bytes_
                                              : channel(rank, Connection::first_phase).next_piece().data());
  }
  const auto bytes = channel(others_[0], Connection::first_phase).next_piece().size();
  kernels::reduce(request.type, request.op, operands_,
                  transfers_.reduced.value_or(ByteSpan()).subspan(reduced_bytes_, bytes));
  reduced_bytes_ += bytes;
  for (const auto other : others_) channel(other, Connection::first_phase).take_piece();
  return true;
}

// A rank with another signature cannot finish either, so it still has its call to name.
void CollectiveQueue::check_call_of(std::uint32_t rank, const Request& request) {
  const Channel& first = channel(rank, Connection::first_phase);
  const Envelope* theirs = first.next_envelope();
  if (theirs == nullptr || !first.is_receiving() || first.has_expected_piece()) return;
  if (theirs->signature == request.signature) {
    throw input_error("in {}, rank {} expects {} bytes from rank {}, which sends {}; make the ranks' sizes match",
                      request.call, members_.global_ranks[members_.rank], first.expected().bytes,
                      members_.global_ranks[rank], theirs->bytes);
  }
  if (!std::exchange(has_sent_mismatch_, true)) members_.connections[rank]->peer.send(Mismatch{number_, request.call});
}

Error CollectiveQueue::on_mismatch(std::uint32_t rank, const Mismatch& mismatch) const {
  const bool is_current = current() != nullptr && mismatch.number == number_;
  return mismatch_error(members_.global_ranks[rank], mismatch.call, members_.global_ranks[members_.rank],
                        is_current ? current()->call : "another collective");
}

// What the link has taken is no longer this rank's concern, and what has arrived is safe.
bool CollectiveQueue::needs(std::uint32_t rank) const {
  return std::ranges::any_of(phases, [&](auto phase) {
    const Channel& lane = channel(rank, phase);
    return lane.has_pieces_to_send() || (lane.is_receiving() && !lane.has_expected_piece());
  });
}

std::vector<std::uint32_t> CollectiveQueue::awaited_ranks() const {
  std::vector<std::uint32_t> ranks;
  std::ranges::copy_if(others_, std::back_inserter(ranks), [&](auto other) {
    const Channel& first = channel(other, Connection::first_phase);
    return first.is_receiving() && first.received_bytes() == 0 && first.next_envelope() == nullptr;
  });
  if (ranks.empty()) {
    std::ranges::copy_if(others_, std::back_inserter(ranks), [&](auto other) {
      return needs(other) ||
             std::ranges::any_of(phases, [&](auto phase) { return channel(other, phase).is_sending(); });
    });
  }
  std::ranges::sort(ranks);
  return ranks;
}

}  // namespace paceline::communication
