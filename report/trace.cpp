#include <utility>

#include <fmt/format.h>

#include "report/writers.hpp"

namespace paceline {
namespace {

// Each role is a process of the trace, whatever the real ones were, and keeps its place when a job is resumed.
constexpr std::uint32_t job_process = 1;
constexpr std::uint32_t first_worker_process = 1'000'000;
constexpr std::uint32_t first_shard_process = 2'000'000;

class TraceWriter {
 public:
  TraceWriter(std::ostream& file, const History& history) : file_(file), history_(history) {}

  void write(const Account& account) {
    file_ << trace_start << R"("displayTimeUnit":"ms","traceEvents":[)";
    name_process(job_process, "job");
    for (const auto& mark : account.marks) {
      add(job_process, R"("ph":"i","s":"p","ts":{},"name":{})", mark.at.count(), json_string(mark.text));
    }
    for (const auto& curve : account.curves) {
      for (const auto& point : curve.points) {
        add(job_process, R"("ph":"C","ts":{:.0f},"name":{},"args":{{"value":{}}})", point.seconds * 1e6,
            json_string(curve.name), point.value);
      }
    }
    for (const RoleLog& log : history_.logs()) {
      if (log.role == "worker") add_worker(log);
      if (log.role == "shard") add_shard(log);
    }
    history_.for_each_stretch([this](const Stretch& stretch) { add_stretch(stretch); });
    file_ << "\n]}\n";
  }

 private:
  struct Track {
    Track(std::uint32_t process_id, std::uint32_t thread_number = 0)  // NOLINT(google-explicit-constructor)
        : process(process_id), thread(process_id + thread_number) {}
    std::uint32_t process;
    std::uint32_t thread;
  };

  template <class... Args>
  void add(Track track, fmt::format_string<Args...> fields, Args&&... args) {
    file_ << fmt::format("{}\n{{\"pid\":{},\"tid\":{},{}}}", std::exchange(separator_, ","), track.process,
                         track.thread, fmt::format(fields, std::forward<Args>(args)...));
  }

  void name_process(std::uint32_t process, std::string_view name) {
    add(process, R"("ph":"M","name":"process_name","args":{{"name":{}}})", json_string(name));
    add(process, R"("ph":"M","name":"process_sort_index","args":{{"sort_index":{}}})", process);
  }

  Track open_track(const RoleLog& log, std::uint32_t process, std::string_view name) {
    name_process(process, fmt::format("{} {} on {}", log.role, log.rank, log.host));
    const Track track(process, log.thread);
    add(track, R"("ph":"M","name":"thread_name","args":{{"name":"{}"}})", name);
    return track;
  }

  void add_slice(Track track, Microseconds begin, Microseconds end, std::string_view name, std::string_view arguments) {
    if (end <= begin) return;
    add(track, R"("ph":"X","ts":{},"dur":{},"name":"{}","args":{{{}}})", begin.count(), (end - begin).count(), name,
        arguments);
  }

  // Chunks overlap, so they are asynchronous events. A local id keeps them with their process.
  void add_worker(const RoleLog& log) {
    const Track track = open_track(log, first_worker_process + log.rank, "steps");
    for (const auto& span : log.spans) {
      const auto begin = history_.time_of(span.at);
      const auto end = history_.time_of(span.end);
      if (end <= begin) continue;
      add(track,
          R"("ph":"b","cat":"chunk","id2":{{"local":"{}"}},"ts":{},"name":"chunk","args":{{"table":{},"chunk":{}}})",
          ++last_id_, begin.count(), span.table, span.chunk.value);
      add(track, R"("ph":"e","cat":"chunk","id2":{{"local":"{}"}},"ts":{},"name":"chunk")", last_id_, end.count());
    }
  }

  void add_shard(const RoleLog& log) {
    constexpr std::uint32_t places_for_threads = 100;
    const Track track = open_track(log, first_shard_process + log.rank * places_for_threads, "updates");
    Microseconds covered{};  // A correction of the clock must not make two overlap.
    for (const auto& span : log.spans) {
      const auto begin = std::max(covered, history_.time_of(span.at));
      covered = std::max(begin, history_.time_of(span.end));
      add_slice(track, begin, covered, "update", fmt::format(R"("table":{},"chunk":{})", span.table, span.chunk.value));
    }
    for (const auto& traffic : log.traffic) {
      add(track, R"("ph":"C","ts":{},"name":"thread {}: bytes","args":{{"received":{},"sent":{}}})",
          history_.time_of(traffic.at).count(), log.thread, traffic.bytes_in, traffic.bytes_out);
    }
  }

  void add_stretch(const Stretch& stretch) {
    const Track track(first_worker_process + stretch.log.rank);
    const bool is_cut = stretch.pause.kind == RoleLog::Pause::Kind::cut;
    auto arguments = is_cut ? "" : fmt::format(R"("table":{},"clock":{})", stretch.pause.table, stretch.pause.clock);
    add_slice(track, stretch.begin, stretch.paused, "compute", arguments);
    add_slice(track, stretch.paused, stretch.released, fmt::format("wait for worker {}", stretch.awaited.value),
              arguments);
    if (const auto staleness = stretch.pause.staleness) arguments += fmt::format(R"(,"staleness":{})", *staleness);
    add_slice(track, stretch.released, stretch.end, is_cut ? "cut" : "communicate", arguments);
  }

  std::ostream& file_;
  const History& history_;
  const char* separator_ = "";
  std::uint64_t last_id_ = 0;
};

}  // namespace

void write_trace(std::ostream& file, const History& history, const Account& account) {
  TraceWriter(file, history).write(account);
}

}  // namespace paceline
