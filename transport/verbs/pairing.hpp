#pragma once

#include <paceline/rdma.hpp>

#include "transport/verbs/offer.hpp"

/// Which two ports carry a link. Both sides work it out from the same two offers.
namespace paceline::verbs {

/// Places in the two offers.
struct Pair {
  std::size_t connecting = 0;
  std::size_t listening = 0;

  bool operator==(const Pair&) const = default;
};

/// The pairs that may reach each other, in the order in which to try them. Throws Error if there is none.
[[nodiscard]] std::vector<Pair> rank_pairs(const Offer& connecting, const Offer& listening);

/// `settings` are our own.
[[nodiscard]] Path path_between(const Endpoint& ours, const Endpoint& theirs, const RdmaSettings& settings,
                                const Offer& their_offer);

}  // namespace paceline::verbs
