#pragma once

#include "runtime/wire/role.hpp"

/// What stands behind <paceline/servers.hpp>.
namespace paceline {

struct Succession;

/// What the coordinator's process hears of the job, and tells it. Each may be empty.
struct CoordinatorHooks {
  OnListening on_listening;
  /// When the job starts, and whenever a process comes or goes.
  std::function<void(const Status&)> on_change;
  /// Unless it is the job's first coordinator.
  std::shared_ptr<Succession> succession;
  /// Whether the workers save and leave when they are asked to stop. If too few remain, they do that before the job
  /// fails.
  bool workers_can_save = false;
};
/// Each sets `role`, so that it can be aborted.
awaitable<void> run_coordinator(Environment environment, Options options, CoordinatorHooks hooks,
                                std::weak_ptr<Role>* role = nullptr);
/// The same. It keeps Options::process_list; or else, with a run folder, it leaves its address there while it runs, and
/// the report when the job ends.
awaitable<void> run_coordinator_in_folder(Environment environment, Options options, CoordinatorHooks hooks,
                                          std::weak_ptr<Role>* role = nullptr);

}  // namespace paceline
