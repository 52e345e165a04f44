#pragma once

#include <atomic>
#include <bitset>

#include "runtime/wire/control.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

/// Makes a worker's reports from a look at it in each tick, so that a step pays only for a counter.
class ProgressMeter {
 public:
  void note_progress() { progressed_ = true; }
  /// For a program whose pushes do not count its samples. Any thread.
  void set_samples(std::uint64_t samples) { samples_.store(samples, std::memory_order_relaxed); }
  void note_step(std::size_t table, std::uint64_t staleness, std::uint64_t bytes_pushed) {
    totals_.bytes_pushed += bytes_pushed;
    if (table > 0) return;
    ++totals_.steps;
    totals_.staleness += staleness;
  }

  /// Returns a report, without its clock, when one is due.
  [[nodiscard]] std::optional<ProgressReport> on_tick(Duration elapsed, Activity activity) {
    still_for_ = std::exchange(progressed_, false) ? Duration() : still_for_ + elapsed;
    (waited_ <<= 1)[0] = activity == Activity::waiting || activity == Activity::at_cut;
    const double seconds = totals_.steps > 0 ? std::chrono::duration<double>(elapsed).count() : 0;
    totals_.seconds += seconds;
    totals_.wait_seconds += waited_[0] ? seconds : 0;
    if (++ticks_ % ticks_per_report != 0) return std::nullopt;
    const auto looks = std::min(ticks_, waited_.size());
    return ProgressReport{.activity = activity,
                          .seconds = std::chrono::duration<double>(still_for_).count(),
                          .samples = samples_.load(std::memory_order_relaxed),
                          .wait_fraction = static_cast<double>(waited_.count()) / static_cast<double>(looks),
                          .totals = totals_};
  }

 private:
  static constexpr std::size_t ticks_per_report = 10;

  bool progressed_ = false;
  Duration still_for_{};
  std::bitset<100> waited_;
  std::size_t ticks_ = 0;
  Totals totals_;
  std::atomic<std::uint64_t> samples_ = 0;
};

}  // namespace paceline
