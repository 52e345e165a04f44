// The part of JobState that is copied to the voters.

#include "runtime/control/job_state.hpp"
#include "runtime/wire/archive.hpp"

namespace paceline {
namespace {

void for_each_part(auto& job, const auto& visit) {
  visit(job.workers, job.shards, job.placement);
  visit(job.tables);
  visit(job.reduction.states);
  visit(job.reduction.result);
  visit(job.ring_members, job.ring_addresses);
  visit(job.operation, job.settings, job.view, job.next_worker, job.next_shard, job.evicted, job.wanting_states,
        job.ring, job.ring_opened, job.cut_off, job.asked_for_spare, job.is_repartition_due, job.is_stopping,
        job.failure_after_save, job.coordinator_process, job.wildcard_host);
}

}  // namespace

std::vector<std::string> parts_of(const JobState& job) {
  std::vector<std::string> parts;
  for_each_part(job, [&](const auto&... fields) {
    wire::Writer([&part = parts.emplace_back()](std::string_view more) { part += more; })(fields...);
  });
  return parts;
}

JobState job_state_in(const std::vector<std::optional<std::string>>& parts) {
  JobState job;
  std::size_t next = 0;
  for_each_part(job, [&](auto&... fields) {
    const std::string part = next < parts.size() ? parts[next++].value_or("") : "";
    std::string_view bytes = part;
    const auto source = [&](std::span<char> to) { bytes.remove_prefix(bytes.copy(to.data(), to.size())); };
    wire::Reader(bytes.size(), source, "the copy of the coordinator's state is malformed")(fields...);
  });
  return job;
}

}  // namespace paceline
