#include "report/report.hpp"

#include <algorithm>

#include "base/errors.hpp"
#include "base/files.hpp"
#include "report/writers.hpp"

namespace paceline {
namespace {

std::string folder_name(const std::filesystem::path& run) {
  const auto whole = std::filesystem::absolute(run / "").lexically_normal();
  return whole.parent_path().filename().string();
}

// Its folder's, unless another run's is the same.
std::string name_among(const std::vector<std::filesystem::path>& runs, const std::filesystem::path& run) {
  auto name = folder_name(run);
  return std::ranges::count(runs, name, folder_name) > 1 ? run.string() : name;
}

}  // namespace

void make_report(const ReportOrder& order, const std::function<void(const std::string&)>& tell) {
  const auto& runs = order.runs;
  if (runs.empty() || runs.size() > max_runs_on_a_page) {
    throw input_error("a report shows 1 to {} runs, not {}", max_runs_on_a_page, runs.size());
  }
  if (std::ranges::any_of(runs, &std::filesystem::path::empty)) throw input_error("a run's folder has an empty name");
  auto page = order.page;
  if (page.empty()) page = runs.size() == 1 ? runs.front() / "report.html" : "comparison.html";

  std::vector<Account> accounts;
  std::vector<History> traced;
  for (const auto& run : runs) {
    History history(read_run_logs(run, order.traces));
    accounts.push_back(account_of(history, name_among(runs, run)));
    if (order.traces) traced.push_back(std::move(history));
  }
  require_replaceable(page, page_start);
  replace_file(page, [&](std::ostream& file) { write_page(file, accounts); });
  for (const Account& account : accounts) {
    const auto whose = runs.size() > 1 ? account.name + ": " : "";
    tell(whose + verdict_on(account).headline);
    if (account.bad_lines > 0) tell(whose + warning_of_bad_lines(account));
  }
  tell(fmt::format("the report is {}", page.string()));
  for (std::size_t index = 0; index < traced.size(); ++index) {
    const auto trace = runs[index] / "trace.json";
    require_replaceable(trace, trace_start);
    replace_file(trace, [&](std::ostream& file) { write_trace(file, traced[index], accounts[index]); });
    tell(fmt::format("the trace is {}", trace.string()));
  }
}

void report_on_run(const std::filesystem::path& run, bool traces, const LogSink& log) {
  try {
    make_report({{run}, {}, traces}, [&](const std::string& line) {
      if (log) log(Severity::info, line);
    });
  } catch (const std::exception& error) {
    if (log) log(Severity::warning, fmt::format("the report was not finished: {}", error.what()));
  }
}

}  // namespace paceline
