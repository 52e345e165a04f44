#include "runtime/serving.hpp"

#include "runtime/telemetry/report.hpp"

namespace paceline {

awaitable<void> with_report(Options options, awaitable<void> coordinator) {
  std::exception_ptr failure;
  try {
    co_await std::move(coordinator);
  } catch (const Error& error) {
    if (error.kind() == Error::Kind::input) throw;
    failure = std::current_exception();
  }
  if (!options.run_folder.empty()) report_on_run(options.run_folder, options.trace, options.log);
  if (failure) std::rethrow_exception(failure);
}

awaitable<void> run_coordinator(Options options, OnListening on_listening) {
  const Environment environment = co_await host_environment(options);
  const Oversight oversight{std::move(on_listening)};
  co_await with_report(options, run_coordinator(environment, options, oversight));
}

}  // namespace paceline
