#include "runtime/telemetry/event_log.hpp"

#include <fmt/format.h>

#include "base/errors.hpp"

namespace paceline {
namespace {

constexpr int format_version = 1;

template <class... Args>
void write_line(std::ofstream& file, fmt::format_string<Args...> fields, Args&&... args) {
  if (!file.is_open()) return;
  fmt::memory_buffer line;
  line.push_back('{');
  fmt::format_to(fmt::appender(line), fields, std::forward<Args>(args)...);
  line.append(std::string_view("}\n"));
  file.write(line.data(), static_cast<std::streamsize>(line.size()));
}

}  // namespace

EventLog::EventLog(const std::filesystem::path& path, const Origin& origin) {
  if (path.empty()) return;
  file_.open(path, std::ios::binary);
  if (!file_) throw input_error("cannot write the event log {}: {}", path.string(), errno_text());
  write_line(file_, R"("format":"paceline-events","version":{},"role":"{}","rank":{},"unix_us":{})", format_version,
             origin.role, origin.rank, origin.unix_time.count());
}

void EventLog::record(const Step& step) {
  write_line(file_,
             R"("event":"step","at_us":{},"table":{},"clock":{},"samples":{},)"
             R"("compute_us":{},"wait_us":{},"staleness":{})",
             step.at.count(), step.table, step.clock.value, step.samples, step.compute.count(), step.wait.count(),
             step.staleness);
}

void EventLog::record(const Cut& cut) {
  write_line(file_, R"("event":"cut","at_us":{},"generation":{},"wait_us":{})", cut.at.count(), cut.generation.value,
             cut.wait.count());
}

void EventLog::record(const Refusal& refusal) {
  write_line(file_, R"("event":"refusal","at_us":{},"table":{},"chunk":{},"worker":{},"clock":{})", refusal.at.count(),
             refusal.table, refusal.chunk.value, refusal.worker.value, refusal.clock.value);
}

void EventLog::record(const Traffic& traffic) {
  write_line(file_, R"("event":"traffic","at_us":{},"bytes_in":{},"bytes_out":{})", traffic.at.count(),
             traffic.bytes_in, traffic.bytes_out);
}

bool EventLog::flush() { return !file_.is_open() || file_.flush().good(); }

}  // namespace paceline
