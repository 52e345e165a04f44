#pragma once

#include "runtime/wire/role.hpp"

/// Questions to the coordinator at `options.coordinator`, from outside its job. Each tries to reach it for as long as
/// `options.timeouts.join`. With an empty `options.job`, any job will do.
namespace paceline {

awaitable<Status> ask_status(Options options);
/// A table, for people.
[[nodiscard]] std::vector<std::string> lines_of(const Status& status);
/// Returns once every task has made this call.
awaitable<RendezvousResult> join_rendezvous(Options options, RendezvousEntry call);
/// Sets Worker::asked_to_stop on every worker.
awaitable<void> ask_to_stop(Options options);

}  // namespace paceline
