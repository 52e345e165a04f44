#pragma once

#include <span>
#include <vector>

#include "kernels/update.hpp"
#include "runtime/partition/weight_store.hpp"
#include "runtime/wire/layout.hpp"
#include "transport/arena.hpp"

namespace paceline {

/// One worker's part in an update.
struct Contribution {
  Rank worker;
  const float* gradient = nullptr;
  std::uint64_t used = 0;  ///< One bit for each segment.
  std::uint64_t samples = 0;
  std::uint64_t position = 0;
  float peak = 0;  ///< Of the used segments; finite.
};

/// What lies in the other segments, and between them, is never read.
[[nodiscard]] float peak_of_used(const Chunk& chunk, const float* values, std::uint64_t used);

/// Makes two pushes one, in `to`, which may be either's memory: their mean by samples, or for the rule Add their sum.
void merge(const Chunk& chunk, const Rule& rule, const Contribution& first, const Contribution& second, float* to);

/// The same for the pushes of a round, of any number. `terms` is memory to work in.
[[nodiscard]] Contribution sum(const Chunk& chunk, const Rule& rule, std::span<const Contribution> parts, float* to,
                               std::vector<kernels::Term>& terms);

/// What an update stands for.
struct Occasion {
  std::size_t members = 1;  ///< The workers that the job has now.
  std::size_t pushes = 1;
  double weight = 1;       ///< A factor on its rate.
  kernels::Trend trend{};  ///< Of the whole chunk, which the update keeps current.
};

/// Runs a table's rule on the chunks of one owner, and owns the rule's state. Chunks are numbered within the owner.
class Updater {
 public:
  Updater(const Plan& plan, std::span<const Chunk> chunks, std::uint32_t workers, WeightStore& store);

  /// Gives each new member its own slot, if the rule has such, and drops those of the ranks that are gone.
  void set_members(std::uint32_t workers, std::span<const Rank> members);

  /// The peak of the segments that `used` names, which a Contribution needs. If it is not finite, the push must be
  /// refused. It is 0 for a rule that stores nothing.
  [[nodiscard]] float inspect(const Chunk& chunk, const float* gradient, std::uint64_t used) const;

  /// Whether an update from this push alone would be finite.
  [[nodiscard]] bool fits_alone(std::size_t chunk, const Contribution& part, Occasion occasion);
  /// Keeps a push for the next update. Only under a quorum or a plugin.
  void gather(std::size_t chunk, const Contribution& part);
  [[nodiscard]] const Contribution& gathered(std::size_t chunk) const { return states_[chunk].gathered; }
  /// One push, in `to`, from which apply() makes the same bits as from all `parts`.
  [[nodiscard]] Contribution sum(std::size_t chunk, std::span<const Contribution> parts, float* to);
  /// Makes one update from `parts`, which are in rank order, and what was gathered. If that would store a number that
  /// is not finite, it changes no weight or state and returns false.
  [[nodiscard]] bool apply(std::size_t chunk, std::span<const Contribution> parts, Occasion occasion);

  [[nodiscard]] bool stores() const { return !std::holds_alternative<Mean>(plan_.rule); }
  [[nodiscard]] const std::vector<Slot>& slots() const { return slot_kinds_; }
  /// Null for a rank that is gone.
  [[nodiscard]] float* slot(std::size_t index, std::size_t chunk) const {
    return index < slots_.size() ? part_of(slots_[index].get(), chunk) : nullptr;
  }
  [[nodiscard]] std::span<std::uint32_t> steps(std::size_t chunk) { return states_[chunk].steps; }
  /// For values that are written from outside.
  void raise_peak(std::size_t chunk, float peak) { states_[chunk].peak = std::max(states_[chunk].peak, peak); }

  /// A further array like a slot. Only what is written takes memory.
  [[nodiscard]] std::shared_ptr<Arena> new_array() const {
    return Arena::allocate(slot_floats_ * sizeof(float), Sharing::none);
  }
  [[nodiscard]] float* part_of(Arena* array, std::size_t chunk) const {
    return array != nullptr ? array->floats() + states_[chunk].offset : nullptr;
  }

 private:
  struct ChunkState {
    std::size_t offset = 0;            // In each slot.
    std::vector<std::uint32_t> steps;  // By segment, as PyTorch counts them by parameter.
    float peak = 0;                    // No weight or state has ever been larger.
    Contribution gathered;
  };
  struct Update {
    std::span<const Contribution> parts;
    std::uint64_t samples = 0;
    double rate_factor = 1;   // On lr, for the gradient.
    double decay_factor = 1;  // On lr, for AdamW's decay.
    double momentum_factor = 1;
    double weight = 1;  // For the rule Add, which has no rate.
    kernels::Trend trend{};
    double buffers = 1;  // Of momentum.
    std::array<float*, 2> state{};
  };

  [[nodiscard]] Update prepare(std::size_t chunk, std::span<const Contribution> parts, Occasion occasion) const;
  [[nodiscard]] bool cannot_overflow(std::size_t chunk, const Update& update) const;
  [[nodiscard]] bool rehearse(std::size_t chunk, Update update);
  float run(std::size_t chunk, const Update& update, const float* weights, float* new_weights);

  Plan plan_;
  std::span<const Chunk> chunks_;
  WeightStore& store_;
  std::vector<ChunkState> states_;
  std::vector<Slot> slot_kinds_;
  std::size_t slot_floats_ = 0;
  std::vector<std::shared_ptr<Arena>> slots_;  // Null for a rank that is gone.
  std::size_t first_own_slot_ = 0;
  std::shared_ptr<Arena> gathered_;
  std::vector<kernels::Term> terms_;
  std::vector<float> rehearsal_;
};

[[nodiscard]] inline bool has_bit(std::uint64_t bits, std::size_t index) { return (bits >> index & 1U) != 0; }

}  // namespace paceline
