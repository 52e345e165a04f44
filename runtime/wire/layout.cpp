#include "runtime/wire/layout.hpp"

#include <algorithm>

namespace paceline {
namespace {

constexpr std::size_t line_floats = 64 / sizeof(float);
// Below this, a message costs more than sharing the work among owners saves.
constexpr std::size_t least_chunk_floats = 4096 / sizeof(float);
// For all of a table's inboxes together, so that they stay in cache. On shared memory a slot holds no payload.
constexpr std::size_t inbox_budget_bytes = std::size_t{4} << 20;

// The largest size within the limit that gives every owner the same number of chunks.
std::size_t even_chunk_floats(std::size_t floats, std::size_t limit_bytes, std::size_t owners) {
  const auto limit = limit_bytes / sizeof(float) / line_floats * line_floats;
  const auto chunks = round_up(std::max<std::size_t>(round_up(floats, limit) / limit, 1), owners);
  return std::clamp(round_up(round_up(floats, chunks) / chunks, line_floats), least_chunk_floats, limit);
}

}  // namespace

Layout::Layout(const TableSpec& spec, std::uint32_t owners) : chunks(1) {
  std::size_t floats = 0;
  for (const auto& tensor : spec.tensors) {
    tensor_offsets.push_back(floats);
    floats += round_up(tensor.count(), line_floats);
  }
  bytes = floats * sizeof(float);

  const auto unit = block_floats(spec.plan.consistency.compression.codec);
  const auto chunk_floats = round_up(even_chunk_floats(floats, spec.chunk_bytes, owners), unit);
  for (std::uint32_t tensor = 0; tensor < spec.tensors.size(); ++tensor) {
    const auto end = tensor_offsets[tensor] + spec.tensors[tensor].count();
    for (auto at = tensor_offsets[tensor]; at < end;) {
      const auto fitting = [&] {
        const auto room = chunks.back().offset + chunk_floats - at;
        return room >= end - at ? end - at : room / unit * unit;
      };
      if (fitting() == 0 || chunks.back().segments.size() == max_segments) {
        chunks.push_back({.offset = at});
      }
      Chunk& chunk = chunks.back();
      const auto count = fitting();
      chunk.segments.push_back({.tensor = tensor, .offset = at - chunk.offset, .count = count});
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

}  // namespace paceline
