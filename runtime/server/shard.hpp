#pragma once

#include "runtime/wire/role.hpp"

namespace paceline {

/// One thread of a shard. Its `options.rank` counts the threads of all shards. It sets `role`.
awaitable<void> run_shard(Environment environment, Options options, OnListening on_listening,
                          std::weak_ptr<Role>* role = nullptr);
/// Has such a role hand its partitions to the other shards at the next cut, and then end.
void ask_to_leave(Role& shard);

}  // namespace paceline
