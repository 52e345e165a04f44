#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <paceline/plan.hpp>
#include <paceline/policy.hpp>

#include "base/ids.hpp"

namespace paceline {

enum class Verdict : std::uint8_t {
  hold,    ///< The chunk lacks an update that this read must see.
  answer,  ///< Send the chunk as it is now.
  keep,    ///< The chunk holds an update too new for this read; the reader's copy, read at this same clock, stands.
};

/// Counts a chunk's updates since the last cut.
using Version = std::uint32_t;

/// What is to be done with some waiting pushes, whose clocks have then ended.
struct Ruling {
  using Action = Policy::Decision::Action;

  /// In rank order, and valid until the next call. Empty for an update of what was gathered alone.
  std::span<const Rank> pushes;
  Action action = Action::apply;
  double weight = 1;
  std::uint32_t count = 1;      ///< Of the pushes in an update, with those that were gathered.
  std::uint64_t staleness = 0;  ///< Of a single push, in updates.
};

/// Decides for one chunk what becomes of a push and when a read is answered. It does no I/O, and allocates only for new
/// ranks. A worker has one push at a time, and reads only when none of its own is waiting. A call takes constant time
/// on average over a clock.
///
/// With bound s, a read at clock c waits for every update stamped c - s - 1 or earlier, and a push stamped t waits
/// until nobody has a first read to come at a clock of t - s or less.
///
/// Under a quorum, chunks may each gather other workers, and three workers could each wait at one chunk for the other
/// two. So a worker says the *lowest* version that it read of any chunk. Its push is late at a chunk that is past that,
/// and it waits only at one that is not. If all wait, they all do so at the chunk that is furthest behind.
class Scheduler {
 public:
  Scheduler(const Consistency& consistency, std::uint32_t workers, std::unique_ptr<Policy> policy = nullptr);

  /// Starts afresh at a cut: `members` are at `clock`, and nobody else takes part. They may include ranks that are new.
  /// Unless they `have_read` the chunk there, they are yet to.
  void restart(std::span<const Rank> members, Clock clock, bool have_read = true);
  /// The worker is gone, or waits at a cut, and holds nobody back until the next restart. A push of its own that
  /// waits is forgotten. Once all rest, what was gathered is applied.
  void on_rest(Rank worker);

  [[nodiscard]] bool takes_part(Rank worker) const {
    return worker.value < workers_.size() && workers_[worker.value].takes_part;
  }
  /// The stamp of the worker's next push, and the clock of its next read.
  [[nodiscard]] Clock clock(Rank worker) const { return workers_[worker.value].clock; }
  [[nodiscard]] Clock lowest_clock() const { return lowest_clock_.value; }
  [[nodiscard]] Clock highest_clock() const { return highest_clock_; }
  [[nodiscard]] Version version() const { return version_; }
  /// Changes whenever a read that is held may have come free.
  [[nodiscard]] std::uint64_t turn() const { return turn_; }

  /// Whether on_push() has a use for the time.
  [[nodiscard]] bool times_pushes() const { return stretch_ > 0 || policy_ != nullptr; }
  void on_push(Rank worker, Version lowest_read = 0, double seconds = 0);
  /// Empty if nothing may happen now. This and the next throw Error if the user's policy fails.
  [[nodiscard]] std::optional<Ruling> take_ruling();
  [[nodiscard]] Verdict judge_read(Rank worker) const;
  /// Whether a read that was not held is by now one to keep.
  [[nodiscard]] bool is_too_new_for(Rank worker) const {
    return bound_ && highest_clock_ > clock(worker) + *bound_ + stretch_;
  }
  /// The chunk was sent. Returns how many clocks the slowest worker was behind the reader.
  std::uint64_t on_read(Rank worker);

  /// Forgets a push that waits, as if it had not come.
  void withdraw(Rank worker);

  // A backup's scheduler rules on nothing. It is told where its primary's stands, and may take over from there.
  struct Counts {
    Version version = 0;
    std::uint32_t gathered = 0;
    std::uint32_t gatherers = 0;
  };
  struct Position {
    Clock clock;
    std::uint32_t gathered_at = 0;  ///< One more than the version that its last push was gathered at, or 0.
  };
  [[nodiscard]] Counts counts() const { return {version_, gathered_, gatherers_}; }
  [[nodiscard]] Position position(Rank worker) const;
  void follow(Counts counts);
  void follow(Rank worker, Position position);
  /// Reads are not followed, so each worker counts as yet to read at its clock.
  void take_over();
  /// A push has come again that was dealt with before the takeover.
  void on_repeat(Rank worker, Version lowest_read) { workers_[worker.value].lowest_read = lowest_read; }

 private:
  struct Worker {
    bool takes_part = false;
    bool pushed = false;
    Clock clock;      // All its updates stamped earlier are dealt with.
    Clock next_read;  // It will not be sent the chunk for the first time at a lower clock.
    Version read = 0;
    Version lowest_read = 0;
    std::optional<Version> gathered_at;
    std::optional<double> pushed_at;
    double interval = 0;
    std::uint32_t extra_reads = 0;  // That it may make beyond the lower bound, counting the one at its clock.
  };

  /// The least of one field, which only rises, and the first worker that has it.
  struct Floor {
    Clock Worker::* field = nullptr;
    Clock value;
    std::size_t holder = 0;
  };

  void raise(Floor& floor, std::size_t risen);
  void find(Floor& floor);
  [[nodiscard]] bool may_go(Rank worker) const;
  [[nodiscard]] bool has_quorum() const;
  [[nodiscard]] Ruling rule_on(Rank worker);
  void end_clock(Rank worker);
  void stretch_for(Worker& state) const;

  bool in_rounds_;
  std::optional<std::uint32_t> bound_;
  std::uint32_t stretch_;
  std::optional<Quorum> quorum_;
  std::unique_ptr<Policy> policy_;

  std::vector<Worker> workers_;
  std::size_t taking_part_ = 0;
  std::vector<Rank> waiting_;
  std::vector<Rank> ruled_;
  Floor lowest_clock_{&Worker::clock};
  Floor lowest_next_read_{&Worker::next_read};
  Clock highest_clock_;
  Version version_ = 0;
  std::uint32_t gathered_ = 0;
  std::uint32_t gatherers_ = 0;
  std::uint64_t turn_ = 0;
};

/// The user's policy that `consistency` names, or null if it names none. It is loaded only from among `allowed`, since
/// the name may have come over the network. Throws Error.
[[nodiscard]] std::unique_ptr<Policy> make_policy(const Consistency& consistency,
                                                  std::span<const std::filesystem::path> allowed);

}  // namespace paceline
