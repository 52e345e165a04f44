#pragma once

#include <deque>
#include <string>
#include <vector>

#include "runtime/telemetry/event_log.hpp"

namespace paceline {

/// One role's event log. Its times count from 1970, by the coordinator's clock.
struct RoleLog {
  struct Plan {
    std::string mode = "unknown";
    bool waits = true;
    std::optional<std::uint32_t> bound;
    std::string compression = "none";
    std::string transport = "unknown";
    bool is_remote = false;

    friend bool operator==(const Plan&, const Plan&) = default;
  };
  /// A time for which a worker's program stood still.
  struct Pause {
    enum class Kind : std::uint8_t { step, pull, cut };

    Microseconds begin{};
    Microseconds end{};
    Microseconds compute{};  ///< These two came before a step's push.
    Microseconds reads{};
    std::uint64_t clock = 0;
    std::uint64_t samples = 0;
    std::optional<std::uint32_t> staleness;
    std::uint32_t plan = 0;  ///< Among `plans`.
    std::uint16_t table = 0;
    Kind kind = Kind::step;
  };
  struct Metric {
    Microseconds at;
    std::string name;
    double value = 0;
    std::uint64_t samples = 0;
  };
  struct Stall {
    Microseconds begin{};
    Microseconds end{};
  };
  struct Mark {
    Microseconds at{};
    std::string text;
    std::optional<Rank> evicted;
  };

  std::string role;
  std::uint32_t rank = 0;
  std::uint32_t thread = 0;
  std::string host;
  std::uint32_t cores = 0;
  Microseconds begin{};
  Microseconds end{};

  std::vector<Plan> plans{Plan()};
  std::deque<Pause> pauses;  ///< In the order of their ends.
  std::vector<EventLog::Traffic> traffic;
  std::vector<Metric> metrics;
  std::vector<std::pair<std::string, std::string>> facts;
  std::vector<Mark> marks;
  std::vector<Stall> stalls;
  std::deque<EventLog::Span> spans;
  std::uint64_t refusals = 0;
  std::uint32_t most_workers = 0;  ///< That the job had at once.
  std::optional<Mark> failure;     ///< Of the job.
  std::size_t bad_lines = 0;
  std::string first_fault;  ///< With the file and line.
};

/// Skips events that it does not know, and a last line that a killed process left unfinished. It counts other lines
/// that it cannot read, and if that is the first, the role is empty. Throws Error if the file cannot be opened or is of
/// a later version.
[[nodiscard]] RoleLog read_role_log(const std::filesystem::path& file, bool with_spans = false);
/// All of a run's, by when they began. The first also has the bad lines of those without a role.
[[nodiscard]] std::vector<RoleLog> read_run_logs(const std::filesystem::path& run, bool with_spans);

}  // namespace paceline
