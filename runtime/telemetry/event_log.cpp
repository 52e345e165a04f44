#include "runtime/telemetry/event_log.hpp"

#include <cmath>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/close_on_fork.hpp"
#include "base/errors.hpp"

namespace paceline {
namespace {

template <class... Args>
void write_line(std::FILE* file, fmt::format_string<Args...> fields, Args&&... args) {
  // After a full disk, a line that is cut short must stay the last.
  if (file == nullptr || std::ferror(file) != 0) return;
  fmt::memory_buffer line;
  line.push_back('{');
  fmt::format_to(fmt::appender(line), fields, std::forward<Args>(args)...);
  line.append(std::string_view("}\n"));
  std::fwrite(line.data(), 1, line.size(), file);
}

std::string text_field(std::string_view text) { return json_string(text.substr(0, EventLog::max_text_bytes)); }

// A staleness is short enough for the string to allocate nothing.
template <class Number>
std::string or_null(std::optional<Number> number) {
  return number ? fmt::to_string(*number) : "null";
}

}  // namespace

EventLog::EventLog(const std::filesystem::path& run, const Origin& origin, bool traces)
    : spans_left_(traces ? max_spans : 0) {
  std::error_code shows_below;
  std::filesystem::create_directories(run / "events", shows_below);
  const auto thread = origin.thread == 0 ? "" : fmt::format(".{}", origin.thread);
  for (int turn = 1; !file_; ++turn) {
    const auto suffix = turn == 1 ? "" : fmt::format("+{}", turn);
    path_ = run / "events" / fmt::format("{}-{}{}{}.jsonl", origin.role, origin.rank, thread, suffix);
    file_.reset(std::fopen(path_.c_str(), "wxe"));
    const int cause = errno;
    if (!file_ && (cause != EEXIST || !std::filesystem::is_regular_file(path_, shows_below))) {
      throw input_error("cannot write the event log {}: {}", path_.string(), errno_text(cause));
    }
  }
  close_on_fork(::fileno(file_.get()));  // A child's exit would write the buffered lines a second time.
  write_line(file_.get(),
             R"("format":"paceline-events","version":{},"role":"{}","rank":{},"thread":{},"host":{},"cores":{},)"
             R"("unix_us":{})",
             version, origin.role, origin.rank, origin.thread, text_field(origin.host), origin.cores,
             origin.unix_time.count());
  flush();
}

void EventLog::record(const Step& step) {
  write_line(file_.get(),
             R"("event":"step","at_us":{},"table":{},"clock":{},"samples":{},)"
             R"("compute_us":{},"wait_us":{},"staleness":{},"reads_us":{})",
             step.at.count(), step.table, step.clock.value, step.samples, step.compute.count(), step.wait.count(),
             or_null(step.staleness), step.reads.count());
}

void EventLog::record(const Pull& pull) {
  write_line(file_.get(), R"("event":"pull","at_us":{},"table":{},"clock":{},"wait_us":{},"staleness":{})",
             pull.at.count(), pull.table, pull.clock.value, pull.wait.count(), pull.staleness);
}

void EventLog::record(const Cut& cut) {
  write_line(file_.get(), R"("event":"cut","at_us":{},"generation":{},"wait_us":{})", cut.at.count(), cut.epoch.value,
             cut.wait.count());
}

void EventLog::record(const Plan& plan) {
  write_line(file_.get(),
             R"("event":"plan","at_us":{},"table":{},"mode":"{}","waits":{},"bound":{},"compression":"{}",)"
             R"("transport":"{}","remote":{},"workers":{})",
             plan.at.count(), plan.table, plan.mode, plan.waits, or_null(plan.bound), plan.compression, plan.transport,
             plan.is_remote, plan.workers);
}

void EventLog::record(const Refusal& refusal) {
  write_line(file_.get(), R"("event":"refusal","at_us":{},"table":{},"chunk":{},"worker":{},"clock":{})",
             refusal.at.count(), refusal.table, refusal.chunk.value, refusal.worker.value, refusal.clock.value);
}

void EventLog::record(const Traffic& traffic) {
  write_line(file_.get(), R"("event":"traffic","at_us":{},"bytes_in":{},"bytes_out":{})", traffic.at.count(),
             traffic.bytes_in, traffic.bytes_out);
}

void EventLog::record(const Eviction& eviction) {
  write_line(file_.get(), R"("event":"eviction","at_us":{},"worker":{},"cause":{})", eviction.at.count(),
             eviction.worker.value, text_field(eviction.cause));
}

void EventLog::record(const Failure& failure) {
  write_line(file_.get(), R"("event":"failure","at_us":{},"cause":{})", failure.at.count(), text_field(failure.cause));
}

void EventLog::record(const Stall& stall) {
  write_line(file_.get(), R"("event":"stall","at_us":{},"length_us":{})", stall.at.count(), stall.length.count());
}

void EventLog::record(const Offset& offset) {
  write_line(file_.get(), R"("event":"offset","at_us":{},"offset_us":{})", offset.at.count(), offset.offset.count());
}

void EventLog::record(const Metric& metric) {
  const auto value = std::isfinite(metric.value) ? fmt::to_string(metric.value) : "null";
  write_line(file_.get(), R"("event":"metric","at_us":{},"name":{},"value":{},"samples":{})", metric.at.count(),
             text_field(metric.name), value, metric.samples);
}

void EventLog::record(const Fact& fact) {
  write_line(file_.get(), R"("event":"fact","at_us":{},"name":{},"text":{})", fact.at.count(), text_field(fact.name),
             text_field(fact.text));
}

void EventLog::record(const Mark& mark) {
  write_line(file_.get(), R"("event":"mark","at_us":{},"text":{})", mark.at.count(), text_field(mark.text));
}

void EventLog::record(const Span& span) {
  write_line(file_.get(), R"("event":"span","at_us":{},"end_us":{},"table":{},"chunk":{})", span.at.count(),
             span.end.count(), span.table, span.chunk.value);
  if (--spans_left_ == 0) record(Mark{span.end, "the trace is full, so from here on it shows only steps"});
}

void EventLog::flush() {
  if (file_) std::fflush(file_.get());
}

bool EventLog::close() {
  spans_left_ = 0;
  if (!file_) return is_whole_;
  is_whole_ = std::ferror(file_.get()) == 0;
  is_whole_ &= std::fclose(file_.release()) == 0;
  return is_whole_;
}

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace paceline
