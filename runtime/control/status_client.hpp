#pragma once

#include "runtime/wire/role.hpp"

/// Questions to the coordinator at `options.coordinator`, from outside its job. Each tries to reach it for as long as
/// `options.timeouts.join`. With an empty `options.job`, any job will do.
namespace paceline {

awaitable<Status> ask_status(Options options);
/// Of the pod that `options.coordinator` names.
awaitable<PodStatus> ask_pod_status(Options options, std::uint32_t pod);
/// A table, for people.
[[nodiscard]] std::vector<std::string> lines_of(const Status& status);
/// Returns once every task has made this call.
awaitable<RendezvousResult> join_rendezvous(Options options, RendezvousEntry call);
/// Sets Worker::asked_to_stop on every worker.
awaitable<void> ask_to_stop(Options options);

/// `options`, for a visit to the coordinator of `paceline train` in `run`. Throws Error if the run is not under way.
[[nodiscard]] Options aimed_at_training(const std::filesystem::path& run, Options options);
/// Whether an Options::process_list has this process as the coordinator.
[[nodiscard]] bool is_coordinator_in(const std::filesystem::path& list);
/// lines_of() the job at HOST:PORT, or of each that runs in a folder. Throws Error if there is none.
awaitable<std::vector<std::string>> status_table(std::string place);

}  // namespace paceline
