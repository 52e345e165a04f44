#pragma once

#include "app/roles.hpp"
#include "runtime/control/pod.hpp"
#include "runtime/wire/control.hpp"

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

struct TaskPlace : RendezvousResult {
  /// The task's own, with `coordinator` and `address` as its roles need them.
  Options options;
};

/// Task 0 starts the coordinator among `roles`; all find it, and learn their places. Throws any task's error.
/// With a `pod`, that tells the others where the coordinator is.
awaitable<TaskPlace> find_tasks(Roles& roles, Launch launch, Site site, Options options, RendezvousEntry entry,
                                Pod* pod = nullptr);

}  // namespace paceline::app
