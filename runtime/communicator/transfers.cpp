#include "runtime/communicator/transfers.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "transport/arena.hpp"

namespace paceline::communication {
namespace {

using Kind = Request::Kind;

// Until a rank would send this much, a second phase costs more than the bytes that it saves.
constexpr std::size_t one_phase_bytes = std::size_t{128} << 10;

bool overlap(ByteSpan one, ByteSpan other) {
  const std::less<> before;
  return !one.empty() && !other.empty() && before(one.data(), other.data() + other.size()) &&
         before(other.data(), one.data() + one.size());
}

// An output may be the rank's own input, since each element is read before it is written.
bool overwrites_an_input(const Transfers& transfers, std::uint32_t rank) {
  const auto& own = transfers.ranks[rank];
  const ByteSpan own_output = transfers.reduced.value_or(own.receive);
  const bool is_in_place = own.send.data() == own_output.data();
  return std::ranges::any_of(transfers.ranks, [&](const auto& to) {
    const bool keeps_own = is_in_place && (&to == &own || !transfers.reduced);
    if (!keeps_own && overlap(to.send, own_output)) return true;
    return !transfers.reduced && std::ranges::any_of(transfers.ranks, [&](const auto& from) {
      return &from != &own && overlap(to.send, from.receive);
    });
  });
}

void send_from_copies(Transfers& transfers) {
  std::size_t bytes = 0;
  for (const auto& with : transfers.ranks) bytes += round_up(with.send.size(), block_alignment);
  transfers.scratch.resize(bytes);
  std::byte* place = transfers.scratch.data();
  for (auto& with : transfers.ranks) {
    std::ranges::copy(with.send, place);
    with.send = {place, with.send.size()};
    place += round_up(with.send.size(), block_alignment);
  }
}

void plan_broadcast(ByteSpan data, std::uint32_t root, std::uint32_t rank, bool relays, Transfers& transfers) {
  auto& ranks = transfers.ranks;
  const auto share_of = [&](std::uint32_t other) {
    return relays ? block_of(data, other - (other > root ? 1 : 0), ranks.size() - 1) : data;
  };
  if (rank != root) ranks[root].receive = transfers.relayed = share_of(rank);
  for (std::uint32_t other = 0; other < ranks.size(); ++other) {
    if (other == rank || other == root) continue;
    if (rank == root) {
      ranks[other].send = share_of(other);
    } else if (relays) {
      ranks[other].second_receive = share_of(other);
      ranks[other].gets_relay = true;
    }
  }
}

// `root` is any_rank for an all-reduce.
void plan_reduce(ByteSpan data, std::uint32_t root, std::uint32_t rank, bool relays, Transfers& transfers) {
  auto& ranks = transfers.ranks;
  const auto wants_result = [&](std::uint32_t other) { return root == Request::any_rank || other == root; };
  const auto share_of = [&](std::uint32_t other) {
    return relays ? block_of(data, other, ranks.size()) : wants_result(other) ? data : ByteSpan();
  };
  for (std::uint32_t other = 0; other < ranks.size(); ++other) {
    ranks[other].send = share_of(other);
    ranks[other].receive = share_of(rank);
    if (!relays || other == rank) continue;
    ranks[other].gets_relay = wants_result(other);
    if (wants_result(rank)) ranks[other].second_receive = share_of(other);
  }
  transfers.relayed = share_of(rank);
  if (!wants_result(rank)) {
    transfers.scratch.resize(transfers.relayed.size());
    transfers.relayed = transfers.scratch;
  }
  transfers.reduced = transfers.relayed;
}

}  // namespace

ByteSpan block_of(ByteSpan whole, std::size_t index, std::size_t blocks) {
  const auto stride = round_up((whole.size() + blocks - 1) / blocks, block_alignment);
  const auto start = std::min(index * stride, whole.size());
  return whole.subspan(start, std::min(stride, whole.size() - start));
}

void validate(const Request& request, std::uint32_t rank, std::uint32_t size) {
  const Kind kind = request.kind;
  const bool has_all_inputs = kind == Kind::exchange || kind == Kind::reduce_scatter;
  if (request.inputs.size() != (has_all_inputs       ? size
                                : kind == Kind::send ? 1
                                                     : 0) ||
      request.outputs.size() != (kind == Kind::exchange ? size
                                 : kind == Kind::send   ? 0
                                                        : 1)) {
    throw input_error("{} needs one tensor for each of the group's {} ranks", request.call, size);
  }
  if (request.root >= size && (kind != Kind::receive || request.root != Request::any_rank)) {
    throw input_error("{} names a rank outside its group of {}", request.call, size);
  }
  if (has_all_inputs) {
    const auto input = request.inputs[rank].size();
    const auto output = request.outputs[kind == Kind::exchange ? rank : 0].size();
    if (input != output) throw input_error("{} gives itself {} bytes, but expects {}", request.call, input, output);
  }
  if (!kernels::can_reduce(request.type, request.op)) {
    throw input_error("{} asks for a reduction that its type does not have", request.call);
  }
}

void plan_transfers(const Request& request, std::uint32_t rank, std::uint32_t size, Transfers& transfers) {
  transfers.ranks.assign(size, {});
  transfers.reduced.reset();
  transfers.relayed = {};
  const ByteSpan data = request.outputs[0];
  const bool is_large = data.size() * (size - 1) > one_phase_bytes;
  if (request.kind == Kind::broadcast) return plan_broadcast(data, request.root, rank, is_large && size > 2, transfers);
  if (request.kind == Kind::all_reduce) {
    plan_reduce(data, Request::any_rank, rank, is_large, transfers);
  } else if (request.kind == Kind::reduce) {
    plan_reduce(data, request.root, rank, is_large && size > 2, transfers);
  } else {
    if (request.kind == Kind::reduce_scatter) transfers.reduced = data;
    for (std::uint32_t other = 0; other < size; ++other) {
      transfers.ranks[other].send = request.inputs[other];
      transfers.ranks[other].receive = transfers.reduced ? data : request.outputs[other];
    }
  }
  if (overwrites_an_input(transfers, rank)) send_from_copies(transfers);
}

}  // namespace paceline::communication
