#pragma once

#include <string>
#include <vector>

#include <paceline/plan.hpp>

namespace paceline {

/// All that decides how a table's pushes become its weights.
struct Plan {
  Rule rule;
  Consistency consistency;
  Schedule schedule;
};

/// Beyond it, top-k would send more than a cast.
constexpr double max_top_k_share = 0.5;

[[nodiscard]] inline bool is_compressed(const Plan& plan) { return plan.consistency.compression.codec != Codec::none; }

[[nodiscard]] inline bool gossips(const Consistency& consistency) {
  return consistency.on_ring && !consistency.in_rounds;
}

/// Of the values that a pull under top-k sends, if a push sends `share`.
[[nodiscard]] double top_k_pull_share(double share);

/// About what is left of a large tensor's bytes.
struct WireShares {
  double push = 1;
  double pull = 1;
};
[[nodiscard]] WireShares wire_shares(Compression compression);

/// The preset that it is made from, or else "plugin" or "custom".
[[nodiscard]] std::string_view mode_of(const Consistency& consistency);

/// Throws Error, naming the setting, if one is out of range.
void validate(const Plan& plan);

/// The part of a round that an update of so many `pushes` stands for.
[[nodiscard]] double round_share(const Plan& plan, std::size_t workers, std::size_t pushes);
/// The factor on the rate of such an update, after so many `rounds` of them. Without those it has no warm-up.
[[nodiscard]] double push_scale(const Plan& plan, std::size_t workers, std::size_t pushes,
                                std::optional<double> rounds);
/// That factor for Adam, whose update stands for `share` of a round.
[[nodiscard]] double adam_push_scale(double share, double rounds);

/// Consistency::look_ahead, or its default. It is 0 wherever reads are of the stored weights.
[[nodiscard]] double look_ahead_of(const Plan& plan);

[[nodiscard]] bool has_momentum(const Rule& rule);
/// Whether each worker has its own slot of momentum.
[[nodiscard]] bool has_slot_per_worker(const Plan& plan);

/// An array of the rule's state, as long as the weights.
struct Slot {
  std::string name;  ///< As in torch.optim, with "/RANK" after one that is a worker's own.
  float initial = 0;
  bool holds_squares = false;           ///< The rule takes its root.
  std::optional<std::uint32_t> worker;  ///< Whose own it is.
};
/// The workers' own come last, by rank.
[[nodiscard]] std::vector<Slot> state_slots(const Plan& plan, std::uint32_t workers);

}  // namespace paceline
