#pragma once

#include <memory>
#include <string_view>

#include "data/samples.hpp"

namespace paceline::data {

/// The samples of one batch.
struct Draw {
  Part samples;
  std::uint64_t seed = 0;      ///< Of their augmentation.
  std::vector<float> weights;  ///< Of their losses; empty if all are 1.
};

/// Draws from a worker's part without end.
class Sampler {
 public:
  virtual ~Sampler() = default;

  [[nodiscard]] virtual Draw next(std::size_t count) = 0;
  /// Tells it the losses of some samples, before their weights.
  virtual void note(std::span<const std::uint32_t> samples, std::span<const float> losses) = 0;
};

/// Where a sampler starts. It goes on as one would that had drawn `drawn` samples, so a count is all that a checkpoint
/// needs of it. Only the running losses of a loss-aware one start afresh.
struct Start {
  std::uint64_t seed = 0;
  std::uint32_t rank = 0;
  std::uint64_t drawn = 0;
};

[[nodiscard]] std::span<const std::string_view> batching_names();

/// Goes round the part, in a new order each time. A batch may straddle two rounds, so all are whole. With `strata`,
/// which are by sample, each is spread evenly through the round.
[[nodiscard]] std::unique_ptr<Sampler> round_sampler(Part part, Start start,
                                                     std::span<const std::uint32_t> strata = {});

/// Draws more often from strata with a higher running loss, and weights samples so that a mean stays unbiased.
[[nodiscard]] std::unique_ptr<Sampler> loss_aware_sampler(const Part& part, Start start,
                                                          std::vector<std::uint32_t> strata);

/// One of the above, by a name from batching_names(). `strata` are the sharding's; a loss-aware sampler goes by the
/// classes if there is only one.
[[nodiscard]] std::unique_ptr<Sampler> sampler_called(std::string_view batching, const Samples& samples,
                                                      const Normalisation& normalisation,
                                                      const std::vector<std::uint32_t>& strata, Part part, Start start);

}  // namespace paceline::data
