#pragma once

#include <optional>
#include <span>
#include <vector>

#include <paceline/plan.hpp>

#include "base/ids.hpp"

namespace paceline {

enum class Verdict : std::uint8_t {
  hold,    ///< The chunk lacks an update that this read must see.
  answer,  ///< Send the chunk as it is now.
  keep,    ///< The chunk holds an update too new for this read; the reader's copy, read at this same clock, stands.
};

/// Decides for one chunk when a push is applied and when a read is answered. It does no I/O, and allocates only for
/// new ranks. A worker has one push at a time, and reads only when none of its own is waiting.
///
/// With bound s, a read at clock c waits for every update stamped c - s - 1 or earlier, and a push stamped t waits
/// until nobody has a first read to come at a clock of t - s or less.
class Scheduler {
 public:
  Scheduler(const Consistency& consistency, std::uint32_t workers);

  /// Starts afresh at a cut: `members` are at `clock` and have read the chunk there. Nobody else takes part.
  /// They may include ranks that are new.
  void restart(std::span<const Rank> members, Clock clock);
  /// The worker is gone, or waits at a cut, and holds nobody back until the next restart. A push of its own that
  /// waits is forgotten.
  void on_rest(Rank worker);

  [[nodiscard]] bool takes_part(Rank worker) const {
    return worker.value < workers_.size() && workers_[worker.value].takes_part;
  }
  /// The stamp of the worker's next push, and the clock of its next read.
  [[nodiscard]] Clock clock(Rank worker) const { return workers_[worker.value].clock; }

  void on_push(Rank worker);
  /// The waiting pushes that make up the next update, in rank order; they count as applied. Empty if none may go.
  /// Valid until the next call.
  [[nodiscard]] std::span<const Rank> take_update();

  [[nodiscard]] Verdict judge_read(Rank worker) const;
  /// The chunk was sent. Returns how many clocks the slowest worker was behind the reader.
  std::uint64_t on_read(Rank worker);

 private:
  struct Worker {
    bool takes_part = false;
    bool pushed = false;
    Clock clock;      // All its updates stamped earlier are applied.
    Clock next_read;  // It will not be sent the chunk for the first time at a lower clock.
  };

  void find_floors();

  bool in_rounds_;
  std::optional<std::uint32_t> bound_;
  std::vector<Worker> workers_;
  std::vector<Rank> update_;
  Clock lowest_clock_;
  Clock lowest_next_read_;
  Clock highest_clock_;
};

}  // namespace paceline
