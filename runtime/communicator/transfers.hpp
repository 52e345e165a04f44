#pragma once

#include "runtime/communicator/request.hpp"

namespace paceline::communication {

/// What one rank moves in a collective. In the first phase it sends a message, perhaps empty, to every other rank, so
/// all see each other's call. In the second it relays what it has reduced or been given, piece by piece.
///
/// One rank reduces each element, from all inputs in rank order. So the bits depend on no size, algorithm or timing.
struct Transfers {
  struct WithRank {
    ByteSpan send;
    ByteSpan receive;  ///< With a reduction, only its size counts.
    ByteSpan second_receive;
    bool gets_relay = false;
  };

  std::vector<WithRank> ranks;  ///< This rank's own `send` is copied to its `receive`, or takes part in the reduction.
  std::optional<ByteSpan> reduced;
  ByteSpan relayed;  ///< It is ready as far as the reduction is, or else the message from the root.
  std::vector<std::byte> scratch;
};

/// A multiple of every element's size.
constexpr std::size_t block_alignment = 64;
/// Of about equal ones. The last may be empty.
[[nodiscard]] ByteSpan block_of(ByteSpan whole, std::size_t index, std::size_t blocks);

/// Throws Error if the request's memory does not suit its kind.
void validate(const Request& request, std::uint32_t rank, std::uint32_t size);
/// `transfers` may hold an earlier plan, whose memory is used again.
void plan_transfers(const Request& request, std::uint32_t rank, std::uint32_t size, Transfers& transfers);

}  // namespace paceline::communication
