#pragma once

#include "app/roles.hpp"
#include "runtime/control/launch.hpp"

namespace paceline::app {

/// What the user said of where the job listens. Each may be empty.
struct Site {
  std::string coordinator;
  std::string address;
  std::string interface;
};
[[nodiscard]] Site site_of(const train::Job& job);

/// Both throw Error.
[[nodiscard]] std::string address_on(const std::string& interface);
void try_to_listen(const std::string& address);

/// Where the coordinator is to listen. Throws Error.
[[nodiscard]] std::string listening_address(const Site& site, bool on_one_host);

/// What a task tells all others before they pick their roles.
struct TaskInfo {
  std::string host;
  std::string network;
  std::string error;                ///< Why it cannot take part.
  std::string folder;               ///< The run's, from task 0.
  std::uint32_t shard_threads = 1;  ///< Task 0's counts, since the default depends on the host.
};

struct TaskList {
  std::vector<TaskInfo> tasks;
  /// The task's own, with `coordinator` and `address` as its roles need them.
  Options options;

  /// All tasks, taking one from each host in turn. It starts with task 0.
  [[nodiscard]] std::vector<std::uint32_t> across_hosts() const;
};

/// Task 0 starts the coordinator among `roles`; all find it, and hear from each other. Throws any task's error.
awaitable<TaskList> find_tasks(Roles& roles, Launch launch, Site site, Options options, TaskInfo info);

}  // namespace paceline::app
