#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "transport/arena.hpp"

namespace paceline {

static_assert(std::endian::native == std::endian::little, "Frames and tensors travel as they lie in memory.");

/// An ordered stream of messages with its own credits, so that a full one holds back no other.
using Lane = std::uint16_t;
/// Bounds the state that a peer can make a link allocate.
constexpr std::size_t max_lanes = 1024;

/// What travels beside a payload. The link reads only the lane.
struct Header {
  using Bytes = std::array<std::byte, 48>;

  Lane lane = 0;
  Bytes bytes{};

  template <class Fields>
  [[nodiscard]] static Header of(Lane lane, const Fields& fields) {
    static_assert(sizeof(Fields) <= sizeof(Bytes) && std::has_unique_object_representations_v<Fields>);
    Header header{.lane = lane};
    std::memcpy(header.bytes.data(), &fields, sizeof fields);
    return header;
  }

  template <class Fields>
  [[nodiscard]] Fields as() const {
    static_assert(sizeof(Fields) <= sizeof(Bytes) && std::is_trivially_copyable_v<Fields>);
    Fields fields;
    std::memcpy(static_cast<void*>(&fields), bytes.data(), sizeof fields);
    return fields;
  }
};

/// Memory that the peer exposed. It means something only on the link that made it.
struct RemoteSpan {
  std::uint32_t region = 0;  ///< Which of the peer's exposures.
  std::uint32_t key = 0;     ///< The rkey, or the number of a shared arena.
  std::uint64_t base = 0;    ///< Where the exposure starts: an address, or an offset in the shared arena.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;

  [[nodiscard]] RemoteSpan subspan(std::uint64_t start, std::uint64_t size) const {
    check(fits(start, size, bytes), "a part lies within its span");
    return {region, key, base, offset + start, size};
  }
};

enum class FrameType : std::uint8_t { credit, grant, lend, put, goodbye };

/// The unit of every transport's wire format. Any frame can return credits.
struct Frame {
  FrameType type = FrameType::credit;
  std::uint8_t slot = 0;  ///< lend: the inbox slot that it takes.
  Lane lane = 0;
  std::uint32_t region = 0;  ///< put: the exposure. lend on shm: the sender's arena.
  std::uint64_t offset = 0;  ///< Within `region`.
  std::uint64_t bytes = 0;   ///< Of the payload.
  Lane freed_lane = 0;
  std::uint16_t freed_receives = 0;  ///< verbs: receive requests posted again.
  std::uint32_t freed_slots = 0;     ///< One bit for each slot of `freed_lane` that is free again.
  Header::Bytes header{};
};
static_assert(sizeof(Frame) == 80 && std::has_unique_object_representations_v<Frame>);

/// One bit each in Frame::freed_slots.
constexpr std::uint32_t max_slots = 32;

/// A frame with room for a payload that is cheaper to copy than to move on its own: one cell of a shared-memory ring,
/// or one verbs receive buffer.
struct alignas(64) Cell {
  Frame frame;
  std::array<std::byte, 1024 - sizeof(Frame)> payload{};
};
constexpr std::size_t small_payload_bytes = sizeof(Cell::payload);

[[nodiscard]] constexpr bool is_small(const Frame& frame) { return frame.bytes <= small_payload_bytes; }

}  // namespace paceline
