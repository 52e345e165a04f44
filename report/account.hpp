#pragma once

#include "report/history.hpp"

namespace paceline {

/// Where some workers' time went.
struct TimeSplit {
  Microseconds compute{};
  Microseconds communication{};
  Microseconds waiting{};

  [[nodiscard]] Microseconds total() const { return compute + communication + waiting; }
  [[nodiscard]] double share(Microseconds part) const {
    return total().count() > 0 ? static_cast<double>(part.count()) / static_cast<double>(total().count()) : 0;
  }
  TimeSplit& operator+=(const TimeSplit& more) {
    compute += more.compute;
    communication += more.communication;
    waiting += more.waiting;
    return *this;
  }
};

/// How many updates stale a push is among the most workers that the defaults have been measured with.
constexpr std::uint64_t studied_staleness = 15;
constexpr std::uint64_t very_stale = 3 * studied_staleness;

/// What the report shows of a run.
struct Account {
  struct Worker {
    std::string host;
    std::uint64_t pushes = 0;
    TimeSplit time;
    Microseconds held_others{};  ///< The sum of their waits for it, while it lived.
    std::map<Rank, Microseconds> waited_for;
    bool is_lost = false;
    /// Others' pushes that came between its read and its own push: in all, in its very stale steps, and in the worst.
    std::uint64_t pushes_missed = 0;
    std::uint64_t pushes_missed_when_very_stale = 0;
    std::uint64_t most_pushes_missed = 0;
  };
  struct Shard {
    std::string host;
    double bytes_in = 0;
    double bytes_out = 0;
    Microseconds frozen{};  ///< While the job ran.
  };
  /// The time under one plan of the main table.
  struct Period {
    RoleLog::Plan plan;
    Microseconds begin;
    TimeSplit time;
  };
  struct Point {
    double seconds = 0;
    double samples = 0;
    double value = 0;
  };
  struct Curve {
    std::string name;
    std::vector<Point> points;  ///< Means, if there were many.
    double last = 0;
  };
  struct Mark {
    enum class Kind : std::uint8_t { change, loss, checkpoint, other };

    Microseconds at{};
    Kind kind = Kind::other;
    std::string text;
  };
  struct Crowd {
    std::size_t workers = 0;
    std::uint32_t cores = 0;
  };

  std::string name;
  Microseconds length{};
  TimeSplit time;
  Microseconds awaiting_evictions{};  ///< Each of these two is a part of its waiting.
  Microseconds waiting_at_cuts{};
  std::map<Rank, Worker> workers;
  std::map<std::uint32_t, Shard> shards;
  std::map<std::string, Crowd> hosts;
  std::vector<Period> periods;
  std::map<std::uint32_t, std::uint64_t> reads_by_staleness;
  std::vector<Point> pushes_per_second;
  std::vector<Curve> curves;
  std::vector<std::pair<std::string, std::string>> facts;
  std::vector<Mark> marks;  ///< By time.
  std::uint64_t refusals = 0;
  std::size_t unlogged_workers = 0;
  std::size_t bad_lines = 0;
  std::string first_fault;
  std::vector<std::string> earlier_failures;  ///< From which it was resumed.
  std::optional<std::string> failure;         ///< The cause, if that is how it ended.
};

[[nodiscard]] Account account_of(const History& history, std::string name);

/// What held a run back, in plain text.
struct Finding {
  std::string headline;
  std::string evidence;
  std::string advice;                  ///< May be empty.
  std::vector<std::string> incidents;  ///< Switches, losses and dropped pushes.
};

[[nodiscard]] Finding verdict_on(const Account& account);
/// One of its incidents, if there are any such lines.
[[nodiscard]] std::string warning_of_bad_lines(const Account& account);

}  // namespace paceline
