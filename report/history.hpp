#pragma once

#include <functional>
#include <map>

#include "report/log_reader.hpp"

namespace paceline {

/// A worker's time from the end of one pause to the end of the next, by the run's clock. It computes until `paused`,
/// waits for `awaited` until `released`, and then communicates.
struct Stretch {
  const RoleLog& log;
  const RoleLog::Pause& pause;
  Microseconds begin;
  Microseconds paused;
  Microseconds released;
  Microseconds end;
  Rank awaited;
  bool awaits_eviction = false;
};

/// A run's logs, read together. Its clock starts with the first step, and stands still between a stop and a resumption.
class History {
 public:
  explicit History(std::vector<RoleLog> logs);

  [[nodiscard]] const std::vector<RoleLog>& logs() const { return logs_; }
  [[nodiscard]] Microseconds time_of(Microseconds logged) const;
  /// The start and each resumption begin an attempt.
  [[nodiscard]] std::size_t attempt_of(const RoleLog& log) const;
  /// When it went on after a stop.
  [[nodiscard]] std::vector<Microseconds> resumptions() const;
  /// Visits each worker's, from its first step to its last.
  void for_each_stretch(const std::function<void(const Stretch&)>& visit) const;

 private:
  struct Attempt {
    Microseconds begin;
    Microseconds first_step;
    Microseconds end;
    Microseconds start{};  // By the run's clock.
  };
  struct Arrival {
    Microseconds at;
    std::int64_t clock = 0;
    Rank worker;
    Microseconds step_began{};
  };
  using Arrivals = std::vector<Arrival>;

  void find_awaited(Stretch& stretch) const;
  static void find_late_logged(Stretch& stretch, const Arrivals& pushes, std::int64_t latest_clock);

  std::vector<RoleLog> logs_;
  std::vector<Attempt> attempts_;
  std::map<std::uint16_t, Arrivals> pushes_;  // By table. Each of these is sorted by time.
  Arrivals cuts_;
  Arrivals evictions_;
};

}  // namespace paceline
