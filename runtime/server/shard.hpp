#pragma once

#include "runtime/wire/role.hpp"

namespace paceline {

/// One thread of a shard. Its `options.rank` counts the threads of all shards. It sets `role`.
awaitable<void> run_shard(Environment environment, Options options, OnListening on_listening,
                          std::weak_ptr<Role>* role = nullptr);

}  // namespace paceline
