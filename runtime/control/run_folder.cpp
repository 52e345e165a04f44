#include "report/report.hpp"
#include "runtime/control/coordinator.hpp"
#include "runtime/control/running_jobs.hpp"

namespace paceline {

awaitable<void> run_coordinator_in_folder(Environment environment, Options options, CoordinatorHooks hooks,
                                          std::weak_ptr<Role>* role) {
  std::optional<CoordinatorFile> file;
  hooks.on_listening = [&, tell = std::move(hooks.on_listening)](const std::string& address) {
    if (!options.run_folder.empty()) file.emplace(options, address);
    if (tell) tell(address);
  };
  std::exception_ptr failure;
  try {
    co_await run_coordinator(environment, options, hooks, role);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::input) throw;
    failure = std::current_exception();
  }
  file.reset();
  if (!options.run_folder.empty()) report_on_run(options.run_folder, options.trace, options.log);
  if (failure) std::rethrow_exception(failure);
}

awaitable<void> run_coordinator(Options options, OnListening on_listening) {
  const Environment environment = co_await host_environment(options);
  const CoordinatorHooks hooks{std::move(on_listening)};
  co_await run_coordinator_in_folder(environment, options, hooks);
}

}  // namespace paceline
