#pragma once

#include <mutex>

#include "runtime/control/launch.hpp"
#include "runtime/wire/role.hpp"

namespace paceline {

/// This process as one of a Kubernetes job's pods. Those share no folder and are replaced one by one, and the
/// coordinator may move to any of them. So each has a known name and port, at which it says where the coordinator is.
/// Any thread.
class Pod {
 public:
  struct Found {
    std::string coordinator;  ///< Empty if this is the first pod, and is to start one.
    bool has_started = false;
  };

  /// It answers on a thread of its own until the process ends. There is one for each process. Throws Error.
  [[nodiscard]] static Pod& open(const Launch& launch, const Options& options);

  /// Says where the coordinator of `options.job` is, and has `options` keep that current.
  void announce(Options& options);

  /// Waits for `options.job`. The first pod starts it only when every other has said that it is in none, so a
  /// replacement never starts a second one. Returns nothing if `is_moot` comes to hold first.
  awaitable<std::optional<Found>> find_job(Options options, std::function<bool()> is_moot = {});
  /// For a pod that has been told to terminate. Whether the job is sure to go on without it: it is the only one to go,
  /// and has no last copy. If not, the job should save.
  awaitable<bool> can_hand_over(Options options);

  [[nodiscard]] PodStatus status() const;

 private:
  explicit Pod(Launch launch) : launch_(std::move(launch)) {}

  const Launch launch_;
  mutable std::mutex mutex_;
  PodStatus status_;
};

}  // namespace paceline
