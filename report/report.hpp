#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <paceline/log.hpp>

namespace paceline {

struct ReportOrder {
  std::vector<std::filesystem::path> runs;
  /// By default report.html in the run's folder, or comparison.html in the current one for several.
  std::filesystem::path page;
  /// Whether each run's folder gets a trace.json too.
  bool traces = false;
};

/// Tells the user each run's verdict, and where the files are. Throws Error.
void make_report(const ReportOrder& order, const std::function<void(const std::string&)>& tell);

/// At the end of a job, whose outcome it does not change: a failure is only a warning. `log` may be empty.
void report_on_run(const std::filesystem::path& run, bool traces, const LogSink& log);

}  // namespace paceline
