#include "runtime/control/process_list.hpp"

#include <algorithm>

namespace paceline {
namespace {

constexpr double latest_warning_seconds = 30;

bool waits(const ProgressReport& report) {
  return report.activity == Activity::waiting || report.activity == Activity::at_cut;
}

}  // namespace

void ProcessList::add(Status::Process process) {
  if (process.kind == RoleKind::worker) {
    const Rank rank{process.rank};
    workers_[rank].process = std::move(process);
    return;
  }
  servers_.push_back(std::move(process));
  std::ranges::sort(servers_, {},
                    [](const Status::Process& one) { return std::pair(one.kind == RoleKind::shard, one.rank); });
}

void ProcessList::on_leave(Rank rank) { workers_.at(rank).process.has_left = true; }
void ProcessList::on_shard_lost(std::uint32_t rank) {
  std::erase_if(servers_, [rank](const auto& server) { return server.kind == RoleKind::shard && server.rank == rank; });
}

void ProcessList::on_eviction(Rank rank) { workers_.erase(rank); }

std::optional<ProcessList::Stall> ProcessList::on_progress(Rank rank, const ProgressReport& report) {
  Entry& entry = workers_.at(rank);
  entry.process.progress = report;
  // The threshold doubles, so that a worker whose every step is long is named once.
  const double warning_seconds =
      std::min(patience_seconds_,
               std::max(std::min(patience_seconds_ / 2, latest_warning_seconds), 2 * entry.warned_at_seconds));
  if (waits(report) || !(report.seconds > warning_seconds)) return std::nullopt;
  // Between steps a program may do as it likes, for as long as nobody waits.
  const double stalled =
      report.activity == Activity::computing ? report.seconds : std::min(report.seconds, longest_wait_seconds());
  if (stalled <= warning_seconds) return std::nullopt;
  entry.warned_at_seconds = stalled;
  return Stall{stalled > patience_seconds_, stalled};
}

double ProcessList::longest_wait_seconds() const {
  double longest = 0;
  for (const auto& [rank, entry] : workers_) {
    const Status::Process& process = entry.process;
    if (!process.has_left && waits(process.progress)) longest = std::max(longest, process.progress.seconds);
  }
  return longest;
}

std::vector<Status::Process> ProcessList::processes() const {
  std::vector<Status::Process> all = servers_;
  for (const auto& [rank, entry] : workers_) all.push_back(entry.process);
  return all;
}

}  // namespace paceline
