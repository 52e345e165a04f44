#include "report/log_reader.hpp"

#include <algorithm>
#include <fstream>
#include <map>
#include <set>

#include <nlohmann/json.hpp>

#include "base/errors.hpp"

namespace paceline {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// Twice what two texts of the largest size take if every byte is escaped.
constexpr std::size_t max_line_bytes = 24 * EventLog::max_text_bytes;
// Of all of a run's logs. Reading takes half as much memory.
constexpr std::uintmax_t max_log_bytes = std::uintmax_t{8} << 30;
// 142 years, so that sums of a few cannot overflow.
constexpr std::int64_t max_time_us = std::int64_t{1} << 52;
constexpr std::uint64_t max_index = 65'535;

// One object of a log. Each method throws Error if the field is missing or cannot be right.
class Fields {
 public:
  explicit Fields(const json& object) : object_(object) {
    if (!object.is_object()) throw input_error("this is no line of an event log");
  }

  [[nodiscard]] bool has(const char* key) const { return !find(key).is_null(); }
  [[nodiscard]] bool is_true(const char* key) const { return find(key) == true; }
  [[nodiscard]] double number(const char* key) const { return checked(key, &json::is_number).get<double>(); }
  [[nodiscard]] const std::string& text(const char* key) const {
    return checked(key, &json::is_string).get_ref<const std::string&>();
  }
  template <class Count = std::uint64_t>
  [[nodiscard]] Count count(const char* key, std::uint64_t most = std::numeric_limits<Count>::max()) const {
    const auto value = checked(key, &json::is_number_unsigned).get<std::uint64_t>();
    if (value > most) throw fault(key);
    return static_cast<Count>(value);
  }
  [[nodiscard]] Microseconds time(const char* key) const { return Microseconds(count<std::int64_t>(key, max_time_us)); }
  [[nodiscard]] Microseconds signed_time(const char* key) const {
    if (std::abs(number(key)) > max_time_us) throw fault(key);
    return Microseconds(find(key).get<std::int64_t>());
  }

 private:
  static Error fault(const char* key) {
    return input_error("this is no line of an event log: its '{}' is missing or impossible", key);
  }
  [[nodiscard]] const json& find(const char* key) const {
    static const json absent;
    const auto found = object_.find(key);
    return found != object_.end() ? *found : absent;
  }
  [[nodiscard]] const json& checked(const char* key, bool (json::*is_right)() const noexcept) const {
    const json& value = find(key);
    if (!(value.*is_right)()) throw fault(key);
    return value;
  }

  const json& object_;
};

class LogParser {
 public:
  explicit LogParser(bool with_spans) : with_spans_(with_spans) {}

  void take(const Fields& line) {
    if (log.role.empty()) return take_head(line);
    const std::string& event = line.text("event");
    if (event == "offset") take_offset(line.signed_time("offset_us"));
    const auto at = log.begin + drift_ + line.time("at_us");
    take_event(event, at, line);
    log.end = std::max(log.end, at);
  }

  RoleLog log;
  std::uint64_t version = 0;

 private:
  void take_event(const std::string& event, Microseconds at, const Fields& line) {
    if (event == "stall") log.stalls.push_back({at - line.time("length_us"), at});
    if (event == "step" || event == "pull" || event == "cut") return take_pause(event, at, line);
    if (event == "plan") return take_plan(line);
    if (event == "traffic") log.traffic.push_back({at, line.count("bytes_in"), line.count("bytes_out")});
    if (event == "refusal") ++log.refusals;
    if (event == "fact") log.facts.emplace_back(line.text("name"), line.text("text"));
    if (event == "mark") log.marks.push_back({at, line.text("text")});
    if (event == "eviction") {
      log.marks.push_back({at, line.text("cause"), Rank{line.count<std::uint32_t>("worker", max_index)}});
    }
    if (event == "failure") log.failure = {at, line.text("cause")};
    if (event == "metric") take_metric(at, line);
    if (event == "span" && with_spans_) {
      log.spans.push_back({at, at + line.time("end_us") - line.time("at_us"), line.count("table", max_index),
                           ChunkId{line.count<std::uint32_t>("chunk")}});
    }
  }

  void take_head(const Fields& line) {
    if (!line.has("format") || line.text("format") != "paceline-events") throw input_error("this is no event log");
    version = line.count("version");
    if (version > EventLog::version) return;
    log.rank = line.count<std::uint32_t>("rank", max_index);
    if (line.has("thread")) log.thread = line.count<std::uint32_t>("thread", max_index);
    if (line.has("host")) log.host = line.text("host");
    if (line.has("cores")) log.cores = line.count<std::uint32_t>("cores");
    log.begin = log.end = line.time("unix_us");
    log.role = line.text("role");
  }

  // The first comes before any step, but may be hours. It counts for what went before it too.
  void take_offset(Microseconds offset) {
    if (!first_offset_ && log.pauses.empty()) {
      first_offset_ = offset;
      log.begin += offset;
      log.end += offset;
      for (auto& traffic : log.traffic) traffic.at += offset;
      for (auto& metric : log.metrics) metric.at += offset;
      for (auto& mark : log.marks) mark.at += offset;
    }
    drift_ = offset - first_offset_.value_or(Microseconds());
  }

  void take_pause(std::string_view event, Microseconds at, const Fields& line) {
    using Kind = RoleLog::Pause::Kind;
    RoleLog::Pause pause{.kind = event == "step" ? Kind::step : event == "pull" ? Kind::pull : Kind::cut};
    if (pause.kind != Kind::cut) {
      pause.table = line.count<std::uint16_t>("table");
      pause.clock = line.count("clock", max_time_us);
      pause.plan = plan_of_[pause.table];
      if (line.has("staleness")) pause.staleness = line.count<std::uint32_t>("staleness");
    }
    if (pause.kind == Kind::step) {
      pause.samples = line.count("samples");
      pause.compute = line.time("compute_us");
      if (line.has("reads_us")) pause.reads = std::min(line.time("reads_us"), line.time("wait_us"));
    }
    pause.begin = at + pause.compute + pause.reads;
    pause.end = at + pause.compute + line.time("wait_us");
    log.end = std::max(log.end, pause.end);
    log.pauses.push_back(pause);
  }

  void take_metric(Microseconds at, const Fields& line) {
    const std::string& name = line.text("name");
    if (line.has("value")) return log.metrics.push_back({at, name, line.number("value"), line.count("samples")});
    if (not_finite_.insert(name).second) log.marks.push_back({at, name + " was not finite"});
  }

  void take_plan(const Fields& line) {
    log.most_workers = std::max(log.most_workers, line.count<std::uint32_t>("workers", max_index));
    const auto table = line.count<std::uint16_t>("table");
    log.plans.push_back({line.text("mode"), line.is_true("waits"),
                         line.has("bound") ? std::optional(line.count<std::uint32_t>("bound")) : std::nullopt,
                         line.text("compression"), line.text("transport"), line.is_true("remote")});
    plan_of_[table] = static_cast<std::uint32_t>(log.plans.size() - 1);
  }

  bool with_spans_;
  std::optional<Microseconds> first_offset_;
  Microseconds drift_{};
  std::map<std::uint16_t, std::uint32_t> plan_of_;
  std::set<std::string> not_finite_;
};

}  // namespace

RoleLog read_role_log(const fs::path& file, bool with_spans) {
  std::ifstream lines(file, std::ios::binary);
  if (!lines) throw input_error("cannot read {}: {}", file.string(), errno_text());
  LogParser parser(with_spans);
  std::vector<char> buffer(max_line_bytes);
  for (std::size_t number = 1; lines.peek() != EOF && (parser.log.bad_lines == 0 || !parser.log.role.empty());
       ++number) {
    try {
      if (!lines.getline(buffer.data(), std::ssize(buffer))) {
        lines.clear();
        lines.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
        throw input_error("the line is longer than {} KiB", max_line_bytes >> 10);
      }
      const std::string_view line(buffer.data(), static_cast<std::size_t>(lines.gcount()) - (lines.eof() ? 0 : 1));
      if (line.find_first_not_of(" \t\r") == std::string_view::npos) continue;
      if (!with_spans && line.starts_with(R"({"event":"span")")) continue;
      const auto object = json::parse(line, nullptr, false);
      if (object.is_discarded() && lines.eof() && (!parser.log.role.empty() || line.starts_with('{'))) break;
      parser.take(Fields(object));
    } catch (const Error& error) {
      if (parser.log.bad_lines++ == 0)
        parser.log.first_fault = fmt::format("{}:{}: {}", file.filename().string(), number, error.what());
    }
    if (parser.version > EventLog::version) {
      throw input_error("{}: this event log has version {}; a later Paceline reads it", file.string(), parser.version);
    }
  }
  if (lines.bad()) throw input_error("cannot read {}: {}", file.string(), errno_text());
  return std::move(parser.log);
}

std::vector<RoleLog> read_run_logs(const fs::path& run, bool with_spans) {
  std::error_code error;
  std::vector<fs::path> files;
  std::uintmax_t bytes = 0;
  for (const auto& entry : fs::directory_iterator(run / "events", error)) {
    // Copying from a Mac leaves a hidden twin of each file.
    if (entry.path().extension() != ".jsonl" || entry.path().filename().string().starts_with('.')) continue;
    if (!entry.is_regular_file()) continue;
    files.push_back(entry.path());
    bytes += entry.file_size();
  }
  if (error)
    throw input_error("there is no run in {}: cannot read its folder events: {}", run.string(), error.message());
  if (files.empty()) throw input_error("the run in {} has no event log", run.string());
  if (bytes > max_log_bytes) {
    throw input_error("the event logs in {} are larger than the limit of {} GiB", run.string(), max_log_bytes >> 30);
  }
  std::ranges::sort(files);
  std::vector<RoleLog> logs;
  std::vector<std::string> faults;
  for (const auto& file : files) {
    auto log = read_role_log(file, with_spans);
    if (log.role.empty() && log.bad_lines > 0) faults.push_back(log.first_fault + ", so all of that file is left out");
    if (!log.role.empty()) logs.push_back(std::move(log));
  }
  std::ranges::stable_sort(logs, {}, &RoleLog::begin);
  if (faults.empty()) return logs;
  if (logs.empty()) throw input_error("{}/{}", (run / "events").string(), faults.front());
  logs.front().bad_lines += faults.size();
  logs.front().first_fault = faults.front();
  return logs;
}

}  // namespace paceline
