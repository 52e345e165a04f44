#include "train/straggler.hpp"

#include <random>

namespace paceline::train {
namespace {

bool straggles(const Job& job, std::uint32_t rank, std::uint64_t clock) {
  const auto& kind = job.straggler.kind;
  const auto workers = static_cast<std::uint64_t>(job.cluster.workers);
  if (kind == "fixed") return rank == 0;
  if (kind == "rotating") return clock % workers == rank;
  if (kind != "random") return false;
  std::seed_seq mixer{static_cast<std::uint32_t>(job.train.seed), rank, static_cast<std::uint32_t>(clock)};
  std::array<std::uint32_t, 1> draw{};
  mixer.generate(draw.begin(), draw.end());
  return draw[0] % workers == 0;
}

}  // namespace

std::chrono::duration<double, std::milli> straggler_delay(const Job& job, std::uint32_t rank, std::uint64_t clock) {
  return std::chrono::duration<double, std::milli>(job.straggler.base_ms +
                                                   (straggles(job, rank, clock) ? job.straggler.delay_ms : 0));
}

}  // namespace paceline::train
