#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "report/chart.hpp"
#include "report/page_style.hpp"
#include "report/phrases.hpp"
#include "report/writers.hpp"

// Every function here returns HTML, and passes what comes from a log through html_text().
namespace paceline {
namespace {

using Runs = std::span<const Account>;
using Cells = std::vector<std::string>;

constexpr std::size_t max_marks = 100;
constexpr std::size_t max_mark_bytes = 300;
constexpr std::uint64_t max_staleness_bars = 16;

std::string run_style(Runs runs, const Account& run) { return fmt::format("run{}", &run - runs.data()); }

std::string keyed(std::string_view style, std::string_view text) {
  return fmt::format(R"(<span class="key {}"></span>{})", style, html_text(text));
}

std::string table(const Cells& heads, const std::vector<Cells>& rows) {
  std::string html = R"(<div class="table"><table>)";
  if (!heads.empty()) html += fmt::format("<thead><tr><th>{}</thead>", fmt::join(heads, "<th>"));
  html += "<tbody>";
  for (const Cells& row : rows) {
    html += fmt::format("\n<tr><th>{}<td>{}", row.front(), fmt::join(std::span(row).subspan(1), "<td>"));
  }
  return html + "</tbody></table></div>\n";
}

std::string stacked_bar(std::initializer_list<std::pair<std::string_view, double>> shares) {
  std::string html = R"(<div class="bar">)";
  for (const auto& [style, share] : shares) {
    html += fmt::format(R"(<i class="{}" style="width:{:.1f}%"></i>)", style, 100 * share);
  }
  return html + "</div>";
}

std::string note(std::string_view html) { return fmt::format(R"(<p class="note">{}</p>)", html); }

std::string verdict_part(const Account& run) {
  const Finding finding = verdict_on(run);
  std::string html = fmt::format("<h2>{}</h2><p>{}</p>", html_text(finding.headline), html_text(finding.evidence));
  for (const auto& incident : finding.incidents) html += fmt::format("<p>{}</p>", html_text(incident));
  if (!finding.advice.empty()) html += fmt::format("<p><b>What would help:</b> {}</p>", html_text(finding.advice));
  return html;
}

std::string workers_part(const Account& run) {
  std::vector<Cells> rows;
  for (const auto& [rank, worker] : run.workers) {
    const TimeSplit& time = worker.time;
    const auto most = std::ranges::max_element(worker.waited_for, {}, [](const auto& entry) { return entry.second; });
    const std::array shares{time.share(time.compute), time.share(time.communication), time.share(time.waiting)};
    rows.push_back({fmt::format("{}{}", rank.value, worker.is_lost ? " (lost)" : ""), html_text(worker.host),
                    count_text(worker.pushes),
                    stacked_bar({{"compute", shares[0]}, {"communication", shares[1]}, {"waiting", shares[2]}}),
                    percent_text(shares[0]), percent_text(shares[1]), percent_text(shares[2]),
                    shares[2] < 0.005 ? "" : fmt::format("worker {}", most->first.value),
                    time_text(worker.held_others)});
  }
  return table({"Worker", "Host", "Pushes", "", keyed("compute", "Compute"), keyed("communication", "Communication"),
                keyed("waiting", "Waiting"), "Mostly for", "Others waited for it"},
               rows);
}

std::string staleness_part(const Account& run) {
  if (run.reads_by_staleness.empty()) return note("No read was recorded.");
  const std::uint64_t most = run.reads_by_staleness.rbegin()->first;
  const auto width = most / max_staleness_bars + 1;
  std::vector<std::uint64_t> counts(most / width + 1);
  for (const auto& [staleness, reads] : run.reads_by_staleness) counts[staleness / width] += reads;
  std::vector<chart::Bar> bars;
  bars.reserve(counts.size());
  for (const auto count : counts) {
    bars.push_back({std::to_string(bars.size() * width), static_cast<double>(count), count_text(count) + " reads"});
  }
  return chart::bars("Reads", width == 1 ? "clocks behind" : fmt::format("clocks behind, {} to a bar", width), bars);
}

std::string shards_part(const Account& run) {
  double most = 0;
  for (const auto& [rank, shard] : run.shards) most = std::max(most, shard.bytes_in + shard.bytes_out);
  if (most == 0) return note("No shard recorded any traffic. On a ring, the workers send to each other.");
  std::vector<Cells> rows;
  rows.reserve(run.shards.size());
  for (const auto& [rank, shard] : run.shards) {
    rows.push_back({std::to_string(rank), html_text(shard.host),
                    stacked_bar({{"received", shard.bytes_in / most}, {"sent", shard.bytes_out / most}}),
                    bytes_text(shard.bytes_in), bytes_text(shard.bytes_out)});
  }
  return table({"Shard", "Host", "", keyed("received", "Received"), keyed("sent", "Sent")}, rows);
}

std::string_view mark_style(const Account::Mark& mark) {
  constexpr std::array styles{"change", "loss", "checkpoint", "other"};
  return styles.at(static_cast<std::size_t>(mark.kind));
}

// Switches and losses go before the rest.
std::vector<Account::Mark> shown_marks(const Account& run) {
  auto marks = run.marks;
  std::ranges::stable_sort(marks, {}, &Account::Mark::kind);
  marks.resize(std::min(marks.size(), max_marks));
  std::ranges::stable_sort(marks, {}, &Account::Mark::at);
  for (auto& mark : marks) mark.text.resize(std::min(mark.text.size(), max_mark_bytes));
  return marks;
}

std::string marks_part(const Account& run) {
  std::vector<Cells> rows;
  for (const auto& mark : shown_marks(run)) rows.push_back({time_text(mark.at), keyed(mark_style(mark), mark.text)});
  if (rows.empty()) return note("No switch, death or checkpoint.");
  const auto more = run.marks.size() - rows.size();
  return R"(<div class="facts">)" + table({}, rows) + "</div>" +
         (more > 0 ? note(fmt::format("And {} more.", count_text(more))) : "");
}

std::string curves_part(Runs runs) {
  // Side by side, a mark has the colour of its run.
  std::vector<chart::Flag> flags;
  std::vector<chart::Line> rates;
  std::vector<std::string> names;
  std::string legend;
  for (const Account& run : runs) {
    for (const auto& mark : shown_marks(run)) {
      if (runs.size() > 1 && mark.kind > Account::Mark::Kind::loss) continue;
      const std::string style(runs.size() > 1 ? run_style(runs, run) : std::string(mark_style(mark)));
      flags.push_back({std::chrono::duration<double>(mark.at).count(), style, mark.text.substr(0, 60)});
    }
    auto& rate = rates.emplace_back(chart::Line{run.name, run_style(runs, run)});
    for (const auto& point : run.pushes_per_second) rate.points.emplace_back(point.seconds, point.value);
    for (const auto& curve : run.curves) {
      if (std::ranges::count(names, curve.name) == 0) names.push_back(curve.name);
    }
    if (runs.size() > 1) legend += keyed(run_style(runs, run), run.name) + " &nbsp; ";
  }
  if (runs.size() == 1) {
    legend = fmt::format("Dashed lines: {} &nbsp; {} &nbsp; {} &nbsp; {}", keyed("change", "switch"),
                         keyed("loss", "death or failure"), keyed("checkpoint", "checkpoint"), keyed("other", "other"));
  } else if (!flags.empty()) {
    legend += "A dashed line is a switch or a death.";
  }
  std::string charts;
  for (const auto& name : names) {
    std::vector<chart::Line> by_time;
    std::vector<chart::Line> by_samples;
    for (const Account& run : runs) {
      const auto curve = std::ranges::find(run.curves, name, &Account::Curve::name);
      if (curve == run.curves.end()) continue;
      by_time.push_back({run.name, run_style(runs, run)});
      by_samples.push_back(by_time.back());
      for (const auto& point : curve->points) {
        by_time.back().points.emplace_back(point.seconds, point.value);
        by_samples.back().points.emplace_back(point.samples, point.value);
      }
    }
    charts += chart::lines(name, "seconds", by_time, flags) + chart::lines(name, "samples", by_samples, {});
  }
  charts += chart::lines("pushes a second, of all workers", "seconds", rates, flags, true);
  return fmt::format(R"({}<div class="columns charts">{}</div>)", note(legend), charts);
}

std::vector<std::pair<std::string, std::string>> facts_about(const Account& run) {
  std::vector<std::string> modes;
  for (const auto& [plan, begin, time] : run.periods) {
    if (modes.size() == max_marks) break;
    const auto bound = plan.bound.value_or(0);
    modes.push_back(plan.mode + (bound > 0 ? fmt::format(" with a bound of {}", bound) : ""));
  }
  const RoleLog::Plan plan = run.periods.empty() ? RoleLog::Plan() : run.periods.back().plan;
  std::vector<std::pair<std::string, std::string>> facts{
      {"time from the first step", time_text(run.length)},
      {"waiting", percent_text(run.time.share(run.time.waiting))},
      {"communication", percent_text(run.time.share(run.time.communication))}};
  for (const auto& curve : run.curves) facts.emplace_back("last " + curve.name, fmt::format("{:.5g}", curve.last));
  facts.insert(facts.end(), {{"workers", std::to_string(run.workers.size())},
                             {"consistency", fmt::format("{}", fmt::join(modes, ", then "))},
                             {"transport", plan.transport},
                             {"compression", plan.compression}});
  facts.insert(facts.end(), run.facts.begin(), run.facts.end());
  return facts;
}

std::string facts_part(Runs runs) {
  Cells heads{""};
  std::vector<Cells> rows;
  for (const Account& run : runs) {
    for (const auto& [name, text] : facts_about(run)) {
      auto row = std::ranges::find(rows, html_text(name), [](const Cells& cells) { return cells.front(); });
      if (row == rows.end()) row = rows.insert(row, Cells(runs.size() + 1));
      row->front() = html_text(name);
      row->at(heads.size()) = html_text(text);
    }
    heads.push_back(keyed(run_style(runs, run), run.name));
  }
  return table(runs.size() > 1 ? heads : Cells(), rows);
}

std::string for_each_run(Runs runs, std::string (*part)(const Account&), std::string_view style = "") {
  std::string html;
  for (const Account& run : runs) {
    const auto name = runs.size() > 1 ? fmt::format("<h3>{}</h3>", keyed("", run.name)) : "";
    html += fmt::format(R"(<div class="{} {}">{}{}</div>)", style, run_style(runs, run), name, part(run));
  }
  return html;
}

std::string part(std::string_view id, std::string_view title, std::string_view style, std::string_view html) {
  return fmt::format("<section id=\"{}\">{}<div class=\"{}\">\n{}</div></section>\n", id,
                     title.empty() ? "" : fmt::format("<h2>{}</h2>", title), style, html);
}

}  // namespace

void write_page(std::ostream& file, Runs runs) {
  const auto title = runs.size() == 1 ? html_text(runs.front().name) : fmt::format("{} runs", runs.size());
  file << page_start << R"(<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
)" << fmt::format("<title>Paceline: {0}</title>\n<style>{1}</style>\n<h1>Paceline: {0}</h1>\n", title, page_style)
       << part("verdict", "", "columns", for_each_run(runs, verdict_part, "verdict"))
       << part("workers", "Where each worker's time went", "",
               for_each_run(runs, workers_part) +
                   note("A worker waits until the last push that it needs has been made. Communication is the rest "
                        "of the time until it has new weights. Compute is all else, evaluation included."))
       << part("curves", "Progress", "", curves_part(runs))
       << part("marks", "What happened", "columns", for_each_run(runs, marks_part))
       << part("staleness", "Staleness", "columns charts", for_each_run(runs, staleness_part))
       << part("shards", "Traffic of each shard", "columns", for_each_run(runs, shards_part))
       << part("facts", runs.size() == 1 ? "The run" : "The runs", "facts", facts_part(runs)) << "</html>\n";
}

}  // namespace paceline
