#include "runtime/wire/layout.hpp"

#include <algorithm>
#include <cmath>

namespace paceline {
namespace {

constexpr std::size_t line_floats = 64 / sizeof(float);
// Below this, a message costs more than sharing the work among owners saves.
constexpr std::size_t least_chunk_floats = 4096 / sizeof(float);
// For all of a table's inboxes together, so that they stay in cache. On shared memory a slot holds no payload.
constexpr std::size_t inbox_budget_bytes = std::size_t{4} << 20;
// What the queue of a small switch holds.
constexpr double queue_seconds = 0.01;
// Below this, the cost of each message tells.
constexpr std::uint64_t least_fitted_bytes = std::uint64_t{8} << 10;
// Up to about here, a message's latency outweighs sending the whole table log2 P times.
constexpr std::size_t max_butterfly_bytes = std::size_t{32} << 10;

// The largest size within the limit that gives every owner the same number of chunks.
std::size_t even_chunk_floats(std::size_t floats, std::size_t limit_bytes, std::size_t owners) {
  const auto limit = limit_bytes / sizeof(float) / line_floats * line_floats;
  const auto chunks = round_up(std::max<std::size_t>(round_up(floats, limit) / limit, 1), owners);
  return std::clamp(round_up(round_up(floats, chunks) / chunks, line_floats), least_chunk_floats, limit);
}

void fit_to_long_link(TableSpec& spec, double in_flight, bool is_lower_bound) {
  const double uncoded = in_flight / wire_shares(spec.plan.consistency.compression).push;
  const double wanted = is_lower_bound ? HUGE_VAL : uncoded;
  const double part = std::max(wanted / widest_network_window, static_cast<double>(least_fitted_bytes));
  if (part < static_cast<double>(spec.chunk_bytes)) spec.chunk_bytes = static_cast<std::uint64_t>(part);
  if (spec.window != 0) return;
  const double chunks = std::ceil(wanted / static_cast<double>(spec.chunk_bytes));
  spec.window = static_cast<std::uint32_t>(std::clamp<double>(chunks, narrowest_network_window, max_slots));
}

}  // namespace

Layout::Layout(const TableSpec& spec, std::uint32_t owners) : chunks(1) {
  std::size_t floats = 0;
  for (const auto& tensor : spec.tensors) {
    tensor_offsets.push_back(floats);
    tensor_spans[tensor.name] = {floats, tensor.count()};
    floats += round_up(tensor.count(), line_floats);
  }
  bytes = floats * sizeof(float);

  const std::size_t fragments = spec.plan.consistency.fragments;
  const auto unit = block_floats(spec.plan.consistency.compression.codec);
  const auto chunk_floats = round_up(even_chunk_floats(floats, spec.chunk_bytes, owners * fragments), unit);
  for (std::uint32_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    const auto end = tensor_offsets[tensor] + spec.tensors[tensor].count();
    // By where its middle lies, so that the number of owners changes no bit.
    const auto fragment = tensor_fragments.emplace_back(
        std::min(fragments - 1, fragments * (tensor_offsets[tensor] + end) / std::max<std::size_t>(2 * floats, 1)));
    for (auto at = tensor_offsets[tensor]; at < end;) {
      const auto fitting = [&] {
        const auto room = chunks.back().offset + chunk_floats - at;
        return room >= end - at ? end - at : room / unit * unit;
      };
      const auto segments = chunks.back().segments.size();
      if (fitting() == 0 || segments == max_segments || (segments > 0 && chunks.back().fragment != fragment)) {
        chunks.push_back({.offset = at});
      }
      Chunk& chunk = chunks.back();
      chunk.fragment = fragment;
      const auto count = fitting();
      chunk.segments.push_back({tensor, at - chunk.offset, count, spec.tensors[tensor].halves});
      at += count;
      chunk.count = at - chunk.offset;
    }
  }

  // Neighbours go to different owners, so that all are at work from the first layer's push on.
  std::vector<std::size_t> loads(owners);
  for (Chunk& chunk : chunks) {
    const auto lightest = std::ranges::min_element(loads);
    chunk.owner = static_cast<std::uint32_t>(lightest - loads.begin());
    *lightest += chunk.count;
  }
}

std::vector<Layout::Overlap> Layout::overlaps(const DenseBlock& block) const {
  const auto tensor = tensor_spans.find(block.tensor);
  if (tensor == tensor_spans.end() || !fits(block.offset, block.values.size(), tensor->second.second)) {
    throw running_error("a block lies outside tensor '{}' of table '{}'", block.tensor, block.table);
  }
  const auto begin = tensor->second.first + block.offset;
  const auto end = begin + block.values.size();
  std::vector<Overlap> found;
  auto chunk = std::ranges::upper_bound(chunks, begin, {}, [](const Chunk& each) { return each.offset + each.count; });
  for (; chunk != chunks.end() && chunk->offset < end; ++chunk) {
    for (std::size_t at = 0; at < chunk->segments.size(); ++at) {
      const auto start = chunk->offset + chunk->segments[at].offset;
      const auto first = std::max<std::size_t>(begin, start);
      const auto last = std::min<std::size_t>(end, start + chunk->segments[at].count);
      const auto index = static_cast<std::size_t>(chunk - chunks.begin());
      if (first < last) found.push_back({index, at, first - chunk->offset, first - begin, last - first});
    }
  }
  return found;
}

Layout Layout::part_of(std::uint32_t owner) const {
  Layout part = *this;
  std::erase_if(part.chunks, [owner](const Chunk& chunk) { return chunk.owner != owner; });
  return part;
}

bool suits_butterfly(const TableSpec& spec) {
  const Layout whole(spec, 1);
  return whole.chunks.size() == 1 && whole.bytes <= max_butterfly_bytes;
}

bool is_replicated(const TableSpec& spec) {
  return gossips(spec.plan.consistency) || (spec.plan.consistency.on_ring && suits_butterfly(spec));
}

bool has_ring_backups(const TableSpec& spec, std::size_t members) {
  return spec.plan.consistency.on_ring && members > 1 && !std::holds_alternative<Mean>(spec.plan.rule) &&
         !is_replicated(spec);
}

std::size_t largest_bytes(std::span<const Chunk> chunks) {
  return chunks.empty() ? 0 : std::ranges::max_element(chunks, {}, &Chunk::count)->bytes();
}

Window inbox_window(const TableSpec& spec, Transport transport, std::span<const Chunk> chunks, std::size_t senders) {
  std::size_t slots = std::clamp<std::size_t>(inbox_budget_bytes / senders / spec.chunk_bytes, narrowest_network_window,
                                              widest_network_window);
  if (transport == Transport::shm) slots = max_slots;
  slots = std::min(spec.window != 0 ? spec.window : slots, chunks.size());
  return {static_cast<std::uint32_t>(slots), largest_bytes(chunks)};
}

void fit_to_link(TableSpec& spec, const LinkSpeed& speed, std::size_t flows) {
  // A credit comes back after the push, its round, the backup's answer and the reply.
  const double credit_seconds = 4 * speed.round_trip_seconds;
  const double in_flight = speed.bytes_per_second * (queue_seconds + credit_seconds) / static_cast<double>(flows);
  if (credit_seconds > queue_seconds && in_flight > 0) return fit_to_long_link(spec, in_flight, speed.is_lower_bound);
  if (!(in_flight > 0 && in_flight < static_cast<double>(spec.chunk_bytes * widest_network_window))) return;
  const auto bytes = static_cast<std::uint64_t>(in_flight);
  spec.chunk_bytes = std::min(spec.chunk_bytes, std::max(bytes / narrowest_network_window, least_fitted_bytes));
  if (spec.window != 0) return;
  spec.window = std::max(narrowest_network_window, static_cast<std::uint32_t>(bytes / spec.chunk_bytes));
  // A chunk is not sent before all of it is cast, nor answered before all of it is widened.
  if (const Codec codec = spec.plan.consistency.compression.codec; codec == Codec::bf16 || codec == Codec::fp16) {
    spec.chunk_bytes = std::max(spec.chunk_bytes / 4, std::min(spec.chunk_bytes, least_fitted_bytes));
    spec.window = std::min(spec.window * 4, max_slots);
  }
}

}  // namespace paceline
