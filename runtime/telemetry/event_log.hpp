#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

#include "base/ids.hpp"

namespace paceline {

using Microseconds = std::chrono::microseconds;

/// What one role did, as JSON lines; docs/reference/formats.md describes them. Lines are buffered, so that recording a
/// step makes no system call.
class EventLog {
 public:
  static constexpr int version = 1;
  /// A longer text is cut short.
  static constexpr std::size_t max_text_bytes = 4096;
  /// A trace with many more would not open.
  static constexpr std::uint64_t max_spans = 500'000;

  struct Origin {
    std::string_view role;
    std::uint32_t rank = 0;
    std::uint32_t thread = 0;
    std::string_view host;
    std::uint32_t cores = 0;
    Microseconds unix_time{};  ///< The moment that the events' `at` counts from.
  };
  struct Step {
    Microseconds at;
    std::size_t table = 0;
    Clock clock;
    std::uint64_t samples = 0;
    Microseconds compute;
    Microseconds wait;
    std::optional<std::uint64_t> staleness;  ///< Empty if it read nothing.
    Microseconds reads{};                    ///< The part of `wait` that came before the push.
  };
  struct Pull {
    Microseconds at;
    std::size_t table = 0;
    Clock clock;
    Microseconds wait;
    std::uint64_t staleness = 0;
  };
  struct Cut {
    Microseconds at;
    Epoch epoch;
    Microseconds wait;
  };
  struct Plan {
    Microseconds at;
    std::size_t table = 0;
    std::string_view mode;
    bool waits = false;  ///< Whether one worker can hold another up.
    std::optional<std::uint32_t> bound;
    std::string_view compression;
    std::string_view transport;
    bool is_remote = false;
    std::size_t workers = 0;
  };
  struct Refusal {
    Microseconds at;
    std::size_t table = 0;
    ChunkId chunk;
    Rank worker;
    Clock clock;
  };
  struct Traffic {
    Microseconds at{};
    std::uint64_t bytes_in = 0;
    std::uint64_t bytes_out = 0;
  };
  struct Eviction {
    Microseconds at;
    Rank worker;
    std::string_view cause;
  };
  struct Failure {
    Microseconds at;
    std::string_view cause;
  };
  /// The role's loop stood still until `at`, as when its process is frozen.
  struct Stall {
    Microseconds at;
    Microseconds length;
  };
  struct Offset {
    Microseconds at;
    Microseconds offset;
  };
  struct Metric {
    Microseconds at;
    std::string_view name;
    double value = 0;
    std::uint64_t samples = 0;
  };
  struct Fact {
    Microseconds at;
    std::string_view name;
    std::string_view text;
  };
  struct Mark {
    Microseconds at;
    std::string_view text;
  };
  struct Span {
    Microseconds at;
    Microseconds end;
    std::size_t table = 0;
    ChunkId chunk;
  };

  /// Records nothing.
  EventLog() = default;
  /// Makes a file under `run`/events that no earlier role has used. Throws Error if it cannot.
  EventLog(const std::filesystem::path& run, const Origin& origin, bool traces);

  [[nodiscard]] bool is_open() const { return file_ != nullptr; }
  [[nodiscard]] bool takes_spans() const { return spans_left_ > 0; }
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  void record(const Step& step);
  void record(const Pull& pull);
  void record(const Cut& cut);
  void record(const Plan& plan);
  void record(const Refusal& refusal);
  void record(const Traffic& traffic);
  void record(const Eviction& eviction);
  void record(const Failure& failure);
  void record(const Stall& stall);
  void record(const Offset& offset);
  void record(const Metric& metric);
  void record(const Fact& fact);
  void record(const Mark& mark);
  /// Only while takes_spans().
  void record(const Span& span);

  void flush();
  /// Returns false if any line could not be written. Later ones are ignored.
  bool close();

 private:
  struct Closer {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };

  std::filesystem::path path_;
  std::unique_ptr<std::FILE, Closer> file_;
  std::uint64_t spans_left_ = 0;
  bool is_whole_ = true;
};

/// With its quotes. Bytes that are no UTF-8 are replaced.
[[nodiscard]] std::string json_string(std::string_view text);

}  // namespace paceline
