#pragma once

#include <chrono>

#include "transport/file.hpp"

namespace paceline {

/// Says whether a loop that has run out of work should go on polling. Waking a sleeping thread costs tens of
/// microseconds, but a spin on a shared core takes that time from the very thread that it waits for.
class SpinPolicy {
 public:
  using Instant = std::chrono::steady_clock::time_point;

  SpinPolicy();

  [[nodiscard]] bool allows(Instant now, Instant last_work);

 private:
  [[nodiscard]] bool cores_are_short() const;

  File load_;
  long cores_ = 1;
  Instant sampled_at_;
  double shortage_ = 0;  // The recent share of samples with more runnable threads than cores.
};

}  // namespace paceline
