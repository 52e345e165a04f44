#pragma once

#include <bitset>

#include "runtime/wire/control.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

/// Makes a worker's reports from a look at it in each tick, so that a step pays only for a counter.
class ProgressMeter {
 public:
  void note_progress() { progressed_ = true; }

  /// Returns a report, without its clock, when one is due.
  [[nodiscard]] std::optional<ProgressReport> on_tick(Duration elapsed, Activity activity) {
    still_for_ = std::exchange(progressed_, false) ? Duration() : still_for_ + elapsed;
    (waited_ <<= 1)[0] = activity == Activity::waiting || activity == Activity::at_cut;
    if (++ticks_ % ticks_per_report != 0) return std::nullopt;
    const auto looks = std::min(ticks_, waited_.size());
    return ProgressReport{.activity = activity,
                          .seconds = std::chrono::duration<double>(still_for_).count(),
                          .wait_fraction = static_cast<double>(waited_.count()) / static_cast<double>(looks)};
  }

 private:
  static constexpr std::size_t ticks_per_report = 10;

  bool progressed_ = false;
  Duration still_for_{};
  std::bitset<100> waited_;
  std::size_t ticks_ = 0;
};

}  // namespace paceline
