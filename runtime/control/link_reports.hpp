#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "runtime/wire/control.hpp"
#include "transport/loop/time_source.hpp"

namespace paceline {

/// Collects shards' reports of lost links to workers, so that the coordinator can tell which side is at fault. A
/// shard's first report waits for `delay`, since links that fail together are found one after another. It does no I/O.
class LinkReports {
 public:
  struct Report {
    std::uint32_t shard = 0;
    std::map<Rank, std::string> lost;  ///< With the causes; never empty.
    std::set<Rank> unheard;            ///< Those, and the workers that have fallen silent there.
    Duration waited{};
  };

  explicit LinkReports(Duration delay) : delay_(delay) {}

  void add(std::uint32_t shard, const Eviction& eviction) {
    Report& report = pending_.try_emplace(shard, Report{shard}).first->second;
    report.lost.try_emplace(eviction.rank, eviction.cause);
    report.unheard.insert(eviction.rank);
    report.unheard.insert(eviction.also_silent.begin(), eviction.also_silent.end());
  }

  void on_shard_lost(std::uint32_t shard) { pending_.erase(shard); }
  /// Returns one that is due.
  [[nodiscard]] std::optional<Report> on_tick(Duration elapsed) {
    for (auto& [shard, report] : pending_) report.waited += elapsed;
    const auto due =
        std::ranges::find_if(pending_, [this](const auto& entry) { return entry.second.waited >= delay_; });
    if (due == pending_.end()) return std::nullopt;
    return std::move(pending_.extract(due).mapped());
  }

 private:
  Duration delay_;
  std::map<std::uint32_t, Report> pending_;
};

}  // namespace paceline
