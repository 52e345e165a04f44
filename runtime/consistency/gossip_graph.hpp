#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <set>

namespace paceline {

/// Who gossips with whom. Places lie on a circle, and a member's peers are 1, 2, 4 and so on places away, so that news
/// reaches all within log2 P turns, and the loss of one member cuts nobody off.
class GossipGraph {
 public:
  GossipGraph(std::uint32_t members, std::uint32_t place)
      : members_(members), place_(place), hops_(std::bit_width(members - 1)) {}

  [[nodiscard]] std::set<std::uint32_t> peers() const {
    std::set<std::uint32_t> places;
    for (std::uint32_t hop = 1; hop < members_; hop *= 2)
      places.insert({(place_ + hop) % members_, (place_ + members_ - hop) % members_});
    return places;
  }

  /// The place that this member starts an exchange with. In every other turn it only answers, so that members who keep
  /// in step form pairs.
  [[nodiscard]] std::optional<std::uint32_t> partner(std::uint64_t turn) const {
    if (hops_ == 0) return std::nullopt;
    const std::uint32_t hop = 1U << (turn % hops_);
    if ((place_ / hop + turn / hops_) % 2 != 0) return std::nullopt;
    return (place_ + hop) % members_;
  }

 private:
  std::uint32_t members_;
  std::uint32_t place_;
  std::uint32_t hops_;
};

}  // namespace paceline
