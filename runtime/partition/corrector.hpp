#pragma once

#include "runtime/partition/updater.hpp"

namespace paceline {

/// Corrects single pushes for their staleness, before the rule sees them; docs/reference/consistency.md has the
/// formulas. DANA is the rule's own. Its state is what each worker last read, so it starts afresh at a cut, where all
/// read.
class Corrector {
 public:
  /// `chunks` are its owner's, of a table of `table_floats`.
  Corrector(const Plan& plan, std::span<const Chunk> chunks, std::size_t table_floats);

  void restart(std::uint32_t workers, std::span<const Rank> members);
  /// `highest` is the chunk's highest clock.
  void on_read(std::size_t chunk, Rank worker, const float* weights, Clock highest);
  /// Returns a factor on the rate. It may point `push` to a corrected copy, which is valid until the next call.
  /// `staleness` is in updates.
  [[nodiscard]] double correct(std::size_t chunk, Contribution& push, const float* weights, std::uint64_t staleness);

 private:
  /// DynSGD's account of the pushes that were made from one clock's weights.
  struct Cohort {
    std::uint32_t readers = 0;
    Clock clock;
    std::uint32_t pushes = 0;
  };

  /// One for each member: what that worker read, or for DynSGD a cohort's mean.
  [[nodiscard]] float* array(std::size_t place, std::size_t chunk) const;
  void for_each_used(std::size_t chunk, const Contribution& push, const auto& visit) const;

  Correction correction_;
  float strength_;
  bool is_adaptive_;
  std::span<const Chunk> chunks_;
  std::size_t table_floats_;
  std::vector<std::size_t> offsets_;  // By chunk, and then the end.
  std::vector<std::shared_ptr<Arena>> arrays_;
  std::vector<std::uint32_t> places_;  // Among the members, by rank.
  std::size_t members_ = 0;
  std::vector<Cohort> cohorts_;           // By chunk and place.
  std::vector<std::uint32_t> cohort_of_;  // The same.
  std::vector<float> corrected_;
};

}  // namespace paceline
