#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "base/ids.hpp"

namespace paceline {

/// What one role did, as JSON lines; docs/formats.md describes them. Lines are buffered, so that recording a step makes
/// no system call.
class EventLog {
 public:
  using Microseconds = std::chrono::microseconds;

  struct Origin {
    std::string_view role;
    std::uint32_t rank = 0;
    Microseconds unix_time{};  ///< The moment that the events' `at` counts from.
  };
  struct Step {
    Microseconds at;
    std::size_t table = 0;
    Clock clock;
    std::uint64_t samples = 0;
    Microseconds compute;
    Microseconds wait;
    std::uint64_t staleness = 0;
  };
  struct Cut {
    Microseconds at;
    Generation generation;
    Microseconds wait;
  };
  struct Refusal {
    Microseconds at;
    std::size_t table = 0;
    ChunkId chunk;
    Rank worker;
    Clock clock;
  };
  struct Traffic {
    Microseconds at;
    std::uint64_t bytes_in = 0;
    std::uint64_t bytes_out = 0;
  };

  /// With an empty path it records nothing. Throws Error if the file cannot be made.
  EventLog(const std::filesystem::path& path, const Origin& origin);

  void record(const Step& step);
  void record(const Cut& cut);
  void record(const Refusal& refusal);
  void record(const Traffic& traffic);

  /// Returns false if any line so far could not be written.
  [[nodiscard]] bool flush();

 private:
  std::ofstream file_;
};

}  // namespace paceline
