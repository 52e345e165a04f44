#pragma once

#include "runtime/communicator/channel.hpp"
#include "runtime/communicator/stages.hpp"
#include "runtime/wire/chunk_message.hpp"
#include "runtime/wire/peer.hpp"

namespace paceline::communication {

/// A message up to this size travels with its offer.
constexpr std::size_t eager_bytes = std::size_t{4} << 10;
constexpr std::size_t max_call_bytes = 512;

/// The link to one other rank of a Communicator.
struct Connection {
  /// For the two phases of a collective, and the three steps of a send.
  enum Use : std::uint8_t { first_phase, second_phase, offers, accepts, messages, uses };

  /// Both sides must give the same `window`.
  Connection(Peer& other, Window window, const std::function<void()>& on_sent) : peer(other) {
    for (std::size_t use = 0; use < uses; ++use) {
      const Window of_use = use == offers    ? Window{16, eager_bytes + max_call_bytes}
                            : use == accepts ? Window{16, 0}
                                             : window;
      channels.emplace_back(other.link(), lane_of_table(use), of_use, on_sent);
    }
  }

  Peer& peer;
  std::deque<Channel> channels;
  std::optional<Error> loss;  ///< Once the rank has left, died or failed. What it had sent may still be taken.
  bool has_left = false;
};

/// The ranks of a Communicator.
struct Members {
  [[nodiscard]] std::uint32_t size() const { return static_cast<std::uint32_t>(global_ranks.size()); }

  std::uint32_t rank = 0;
  std::vector<std::uint32_t> global_ranks;               ///< Which errors name them by.
  std::vector<std::unique_ptr<Connection>> connections;  ///< None for this rank.
  HostGrid grid;
};

/// What a request that cannot go on fails its Communicator with.
[[nodiscard]] inline Error mismatch_error(std::uint32_t rank, std::string_view call, std::uint32_t other_rank,
                                          std::string_view other_call) {
  if (other_rank < rank) return mismatch_error(other_rank, other_call, rank, call);
  return input_error("rank {} calls {} where rank {} calls {}; make the ranks' calls match", rank, call, other_rank,
                     other_call);
}

}  // namespace paceline::communication
