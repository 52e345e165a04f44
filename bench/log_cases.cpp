// What one line of the event log costs its role, with its share of the writes to the file.

#include <unistd.h>

#include <fmt/format.h>

#include "base/errors.hpp"
#include "bench/cases.hpp"
#include "runtime/telemetry/event_log.hpp"

namespace paceline::bench {
namespace {

using namespace std::chrono_literals;

template <class Event>
void record_lines(benchmark::State& state, const Event& event) {
  const auto run = std::filesystem::temp_directory_path() / fmt::format("paceline-bench-{}", ::getpid());
  EventLog log(run, {"worker"}, true);
  while (state.KeepRunning()) log.record(event);
  const bool is_whole =
      log.close() && std::cmp_greater(std::filesystem::file_size(log.path()), 50 * state.iterations());
  std::filesystem::remove_all(run);
  if (!is_whole) throw running_error("the event log in {} lacks lines", run.string());
}

}  // namespace

void register_log_cases() {
  const EventLog::Step step{100s, 0, Clock{100'000}, 64, 900us, 300us, 2};
  const EventLog::Span span{100s, 101s, 0, ChunkId{7}};
  benchmark::RegisterBenchmark("event_log/step", record_lines<EventLog::Step>, step);
  benchmark::RegisterBenchmark("event_log/span", record_lines<EventLog::Span>, span)->Iterations(EventLog::max_spans);
}

}  // namespace paceline::bench
