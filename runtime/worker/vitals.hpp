#pragma once

#include <bitset>

#include "runtime/wire/control.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

/// Makes a worker's pulses from a look at it in each tick, so that a step pays only for a counter.
class Vitals {
 public:
  void note_progress() { progressed_ = true; }

  /// Returns a pulse, without its clock, when one is due.
  [[nodiscard]] std::optional<Pulse> on_tick(Duration elapsed, Activity activity) {
    still_for_ = std::exchange(progressed_, false) ? Duration() : still_for_ + elapsed;
    (waited_ <<= 1)[0] = activity == Activity::waiting || activity == Activity::at_cut;
    if (++ticks_ % ticks_per_pulse != 0) return std::nullopt;
    const auto looks = std::min(ticks_, waited_.size());
    return Pulse{.activity = activity,
                 .seconds = std::chrono::duration<double>(still_for_).count(),
                 .wait_fraction = static_cast<double>(waited_.count()) / static_cast<double>(looks)};
  }

 private:
  static constexpr std::size_t ticks_per_pulse = 10;

  bool progressed_ = false;
  Duration still_for_{};
  std::bitset<100> waited_;
  std::size_t ticks_ = 0;
};

}  // namespace paceline
