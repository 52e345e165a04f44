#pragma once

#include <chrono>

#include "train/job/job.hpp"

namespace paceline::train {

/// The delay that [straggler] gives a worker's step. It depends on nothing but these arguments, so that runs in
/// different modes meet the same stragglers.
[[nodiscard]] std::chrono::duration<double, std::milli> straggler_delay(const Job& job, std::uint32_t rank,
                                                                        std::uint64_t clock);

}  // namespace paceline::train
