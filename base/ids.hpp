#pragma once

#include <compare>
#include <cstdint>

namespace paceline {

/// A number that cannot be mixed up with a number of another kind.
template <class Tag, class Number>
struct Id {
  Number value = 0;

  friend constexpr auto operator<=>(Id, Id) = default;
  friend constexpr Id operator+(Id id, Number more) { return {id.value + more}; }
};

/// A worker's place in its job, from 0.
using Rank = Id<struct RankTag, std::uint32_t>;
constexpr std::uint32_t max_workers = 4096;
/// The steps that a worker has finished. The update made at clock c is stamped c.
using Clock = Id<struct ClockTag, std::uint64_t>;
/// A chunk's place in the order that workers push in.
using ChunkId = Id<struct ChunkTag, std::uint32_t>;
/// Counts the views that the coordinator has published.
using Epoch = Id<struct EpochTag, std::uint32_t>;

}  // namespace paceline
