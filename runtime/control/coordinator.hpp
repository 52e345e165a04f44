#pragma once

#include "runtime/wire/role.hpp"

/// What stands behind <paceline/servers.hpp>.
namespace paceline {

/// What the coordinator's process hears of the job. Each may be empty.
struct CoordinatorHooks {
  OnListening on_listening;
  /// When the job starts, and whenever a worker joins or is evicted.
  std::function<void(const Status&)> on_change;
  /// Starts another shard of this rank, which the workers fill from their own copies. Without it, or before the first
  /// table, a lost shard fails the job. Only for shards of one thread.
  std::function<void(std::uint32_t rank)> replace_shard;
  /// Whether the workers save and leave when they are asked to stop. If too few remain, they do that before the job
  /// fails.
  bool workers_can_save = false;
};
/// Each sets `role`, so that it can be aborted.
awaitable<void> run_coordinator(Environment environment, Options options, CoordinatorHooks hooks,
                                std::weak_ptr<Role>* role = nullptr);
/// The same. With a run folder, it leaves its address there while it runs, and the report however it ends.
awaitable<void> run_coordinator_in_folder(Environment environment, Options options, CoordinatorHooks hooks,
                                          std::weak_ptr<Role>* role = nullptr);

}  // namespace paceline
