#include "report/report.hpp"

#include "app/commands.hpp"
#include "app/console.hpp"

namespace paceline::app {

int report_command(const ReportArguments& arguments) {
  Console console;
  const ReportOrder order{{arguments.runs.begin(), arguments.runs.end()}, arguments.out, arguments.trace};
  make_report(order, [&](const std::string& line) { console.line(line); });
  return status_done;
}

}  // namespace paceline::app
