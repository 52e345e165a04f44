#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "transport/frame.hpp"

namespace paceline {

/// Carries frames one way between two processes. It lies in shared memory, which starts as zeros; either side may be
/// faulty, so each keeps its own count and only compares the other's.
struct Ring {
  /// Twice the widest window, so that one table's pushes and credits never wait for room.
  static constexpr std::uint64_t size = 2ULL * max_slots;

  /// The reader tells its count only at multiples of this, since each telling costs a fence.
  static constexpr std::uint64_t read_stride = 8;

  /// The reader watches the number, which shares a cache line with the frame. A count of the ring's own would be one
  /// more line to fetch, before any other.
  struct alignas(64) Slot {
    std::atomic<std::uint64_t> number;  ///< Of the frames written up to and with this one.
    Frame frame;
    decltype(Cell::payload) payload;
  };

  // Each has a cache line of its own, as they are written by different sides at different times.
  alignas(64) std::atomic<std::uint64_t> read;
  alignas(64) std::atomic<std::uint32_t> reader_sleeps;
  alignas(64) std::atomic<std::uint32_t> writer_sleeps;
  std::array<Slot, size> slots;
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

/// The first is written by the side that connected.
using RingPair = std::array<Ring, 2>;

}  // namespace paceline
