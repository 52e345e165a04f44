#pragma once

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/partition/updater.hpp"
#include "runtime/wire/backup_log.hpp"

namespace paceline {

/// A gradient that came through a codec goes to the backup with every bit, but without its zeros or their lower halves.
/// Only the segments in `used` count.

namespace packing {

struct Entry {
  std::uint32_t index = 0;
  std::uint32_t bits = 0;
};

inline void for_each_used(const Chunk& chunk, std::uint64_t used, const auto& visit) {
  for (std::size_t at = 0; at < chunk.segments.size(); ++at) {
    const Segment& segment = chunk.segments[at];
    if (!has_bit(used, at)) continue;
    for (auto index = segment.offset; index < segment.offset + segment.count; ++index) visit(index);
  }
}

}  // namespace packing

/// `to` has room for the chunk. Sets the update's `packing` and `gradient_bytes`.
inline void pack_gradient(const Chunk& chunk, const float* values, std::byte* to, DecidedUpdate& update) {
  const auto bits = [values](std::size_t index) { return std::bit_cast<std::uint32_t>(values[index]); };
  std::size_t nonzero = 0;
  std::uint32_t all_bits = 0;
  packing::for_each_used(chunk, update.push.used, [&](std::size_t index) {
    nonzero += bits(index) != 0 ? 1 : 0;
    all_bits |= bits(index);
  });
  std::size_t bytes = 0;
  const auto add = [&](auto value) {
    std::memcpy(to + std::exchange(bytes, bytes + sizeof value), &value, sizeof value);
  };
  if (nonzero <= chunk.count / 4) {
    update.packing = Packing::nonzero;
    packing::for_each_used(chunk, update.push.used, [&](std::size_t index) {
      if (bits(index) != 0) add(packing::Entry{static_cast<std::uint32_t>(index), bits(index)});
    });
  } else if ((all_bits & 0xFFFF) == 0) {
    update.packing = Packing::upper_halves;
    for (std::size_t index = 0; index < chunk.count; ++index) add(static_cast<std::uint16_t>(bits(index) >> 16));
  } else {
    std::memcpy(to, values, bytes = chunk.bytes());
  }
  update.gradient_bytes = static_cast<std::uint32_t>(bytes);
}

/// Returns where the gradient is, which may be in `bytes` or in `scratch`; or null if it is malformed.
[[nodiscard]] inline const float* unpack_gradient(const Chunk& chunk, const DecidedUpdate& update,
                                                  std::span<const std::byte> bytes, std::span<float> scratch) {
  if (update.packing == Packing::none)
    return bytes.size() == (update.push.used != 0 ? chunk.bytes() : 0) ? reinterpret_cast<const float*>(bytes.data())
                                                                       : nullptr;
  if (scratch.size() < chunk.count) return nullptr;
  if (update.packing == Packing::upper_halves) {
    if (bytes.size() != chunk.bytes() / 2) return nullptr;
    for (std::size_t index = 0; index < chunk.count; ++index) {
      std::uint16_t half = 0;
      std::memcpy(&half, &bytes[index * sizeof half], sizeof half);
      scratch[index] = std::bit_cast<float>(std::uint32_t{half} << 16);
    }
    return scratch.data();
  }
  std::fill_n(scratch.data(), chunk.count, 0);
  for (packing::Entry entry; bytes.size() >= sizeof entry; bytes = bytes.subspan(sizeof entry)) {
    std::memcpy(static_cast<void*>(&entry), bytes.data(), sizeof entry);
    if (entry.index >= chunk.count) return nullptr;
    scratch[entry.index] = std::bit_cast<float>(entry.bits);
  }
  return scratch.data();
}

}  // namespace paceline
