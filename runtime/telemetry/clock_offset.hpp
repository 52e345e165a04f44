#pragma once

#include <algorithm>

#include "runtime/telemetry/event_log.hpp"

namespace paceline {

/// What to add to the time of one of this host's clocks to get another's. A thread can lose its core for many
/// milliseconds between two readings, so of several tries the quickest counts.
Microseconds offset_between(auto from, auto to) {
  constexpr int tries = 4;
  Microseconds offset{};
  auto quickest = Microseconds::max();
  for (int turn = 0; turn < tries; ++turn) {
    const Microseconds before = from();
    const Microseconds reading = to();
    if (const Microseconds took = from() - before; took < quickest) {
      quickest = took;
      offset = reading - before;
    }
  }
  return offset;
}

/// What to add to this host's time to get the coordinator's.
///
/// An answer was made between the moments that its question left and it arrived, which bounds the offset from both
/// sides. The estimate moves only as far as those bounds force it. So it stays 0 on one host, a slow round trip never
/// spoils it, and it follows a drift.
class ClockOffset {
 public:
  /// Returns whether it has moved.
  bool learn(Microseconds asked, Microseconds answer, Microseconds heard) {
    const auto before = value_;
    // Each of the times is rounded down.
    value_ = std::max(std::min(value_, answer - asked + rounding), answer - heard - rounding);
    return value_ != before;
  }
  [[nodiscard]] Microseconds value() const { return value_; }

 private:
  static constexpr Microseconds rounding{2};

  Microseconds value_{};
};

}  // namespace paceline
