#include "runtime/control/link_reports.hpp"

#include <algorithm>

namespace paceline {

void LinkReports::add(std::uint32_t shard, const Eviction& eviction) {
  Report& report = pending_.try_emplace(shard, Report{shard}).first->second;
  report.lost.try_emplace(eviction.rank, eviction.cause);
  report.unheard.insert(eviction.rank);
  report.unheard.insert(eviction.also_silent.begin(), eviction.also_silent.end());
}

std::optional<LinkReports::Report> LinkReports::on_tick(Duration elapsed) {
  for (auto& [shard, report] : pending_) report.waited += elapsed;
  const auto due = std::ranges::find_if(pending_, [this](const auto& entry) { return entry.second.waited >= delay_; });
  if (due == pending_.end()) return std::nullopt;
  return std::move(pending_.extract(due).mapped());
}

}  // namespace paceline
