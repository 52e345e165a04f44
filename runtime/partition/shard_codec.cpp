#include "runtime/partition/shard_codec.hpp"

#include <algorithm>

namespace paceline {
namespace {

constexpr std::uint64_t all_segments = ~std::uint64_t{0};

}  // namespace

ShardCodec::ShardCodec(const TableSpec& spec, std::span<const Chunk> chunks, WeightStore& store)
    : pushes_(spec, ChunkCodec::Direction::push),
      pulls_(spec, ChunkCodec::Direction::pull),
      in_rounds_(spec.plan.consistency.in_rounds),
      takes_means_(std::holds_alternative<Mean>(spec.plan.rule)),
      chunks_(chunks),
      store_(store),
      offsets_{0},
      scratch_(largest_bytes(chunks) / sizeof(float)),
      rounds_(chunks.size()) {
  for (const Chunk& chunk : chunks) offsets_.push_back(offsets_.back() + round_up(chunk.count, 64 / sizeof(float)));
  if (in_rounds_) codes_ = new_array();
}

// Only what is written takes memory.
std::shared_ptr<Arena> ShardCodec::new_array() const {
  return Arena::allocate(offsets_.back() * sizeof(float), Sharing::none);
}

void ShardCodec::restart(std::span<const Rank> members, bool may_change) {
  std::erase_if(readers_, [&](const auto& entry) { return !std::ranges::binary_search(members, entry.first); });
  for (const Rank rank : members) {
    const auto [entry, is_new] = readers_.try_emplace(rank);
    Reader& reader = entry->second;
    if (is_new || may_change || !in_rounds_ || takes_means_) reader.rounds.assign(chunks_.size(), never);
    reader.decoded.reset();
    if (!is_new) continue;
    reader.gradient.resize(scratch_.size());
    if (!in_rounds_) reader.held = new_array();
  }
}

const float* ShardCodec::gradient(Rank worker, std::size_t chunk, const ChunkRequest& push,
                                  std::span<const std::byte> payload) {
  Reader& reader = readers_.at(worker);
  const std::pair wanted{chunk, push.clock};
  if (std::exchange(reader.decoded, wanted) == wanted) return reader.gradient.data();
  return pushes_.decode(chunks_[chunk], push.used, payload, reader.gradient.data(), false) ? reader.gradient.data()
                                                                                           : nullptr;
}

const float* ShardCodec::take_gradient(Rank worker, std::size_t chunk, std::uint64_t used,
                                       std::span<const std::byte>& codes) {
  const auto bytes = pushes_.payload_bytes(chunks_[chunk], used);
  if (!readers_.contains(worker) || bytes > codes.size()) return nullptr;
  float* gradient = readers_.at(worker).gradient.data();
  const auto payload = std::exchange(codes, codes.subspan(bytes)).first(bytes);
  return pushes_.decode(chunks_[chunk], used, payload, gradient, false) ? gradient : nullptr;
}

void ShardCodec::before_round(std::size_t chunk) {
  if (in_rounds_ && !takes_means_) std::copy_n(store_.weights(chunk), chunks_[chunk].count, scratch_.begin());
}

std::span<std::byte> ShardCodec::code_of_round(std::size_t chunk, std::uint64_t used) const {
  return {reinterpret_cast<std::byte*>(part(codes_, chunk)), pulls_.payload_bytes(chunks_[chunk], used)};
}

void ShardCodec::after_round(std::size_t chunk, std::uint64_t used, float* residual) {
  if (!in_rounds_ || used == 0) return;
  const Chunk& layout = chunks_[chunk];
  const float* before = takes_means_ ? nullptr : scratch_.data();
  rounds_[chunk] = {rounds_[chunk].number + 1};
  if (!ChunkCodec::can_carry(layout, used, store_.weights(chunk))) return;
  if (before != nullptr && !ChunkCodec::can_carry(layout, used, before)) return;
  rounds_[chunk].used = used;
  const auto code = code_of_round(chunk, used);
  float* weights = store_.next_version(chunk);  // The update has just left it with no pin.
  pulls_.encode(layout, used, weights, before, residual, code.data());
  if (before != nullptr) std::copy_n(before, layout.count, weights);
  check(pulls_.decode(layout, used, code, weights, before != nullptr), "our own code is sound");
}

std::size_t ShardCodec::answer(Rank worker, std::size_t chunk, const float* weights, ChunkReply& reply,
                               std::byte* payload) {
  Reader& reader = readers_.at(worker);
  const Chunk& layout = chunks_[chunk];
  const Round& round = rounds_[chunk];
  const auto last_read = std::exchange(reader.rounds[chunk], round.number);
  const auto coded = takes_means_ ? ChunkReply::Form::mean : ChunkReply::Form::change;
  if (in_rounds_) {
    const auto used = last_read == round.number ? 0 : round.used;
    if (last_read == never || round.number - last_read > 1 || !used) return 0;
    std::tie(reply.form, reply.used) = std::pair(coded, *used);
    const auto code = code_of_round(chunk, reply.used);
    std::ranges::copy(code, payload);
    return code.size();
  }
  float* held = part(reader.held, chunk);
  if (const bool is_carried = ChunkCodec::can_carry(layout, all_segments, weights); last_read == never || !is_carried) {
    if (!is_carried) reader.rounds[chunk] = never;
    std::copy_n(weights, layout.count, held);
    return 0;
  }
  std::tie(reply.form, reply.used) = std::pair(coded, all_segments);
  std::fill_n(scratch_.begin(), layout.count, 0);
  pulls_.encode(layout, all_segments, weights, held, scratch_.data(), payload);
  const auto bytes = pulls_.payload_bytes(layout, all_segments);
  check(pulls_.decode(layout, all_segments, {payload, bytes}, held, true), "our own code is sound");
  return bytes;
}

}  // namespace paceline
