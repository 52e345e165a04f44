#pragma once

#include <functional>

#include <paceline/blocking.hpp>

namespace paceline::app {

/// Runs a whole job in this process: a coordinator, a shard, and one worker that does `work` and leaves.
void run_trial_job(Transport transport, const std::function<void(blocking::Worker&)>& work, LogSink log = {},
                   const RdmaSettings& rdma = {}, Encryption encryption = Encryption::automatic);

}  // namespace paceline::app
