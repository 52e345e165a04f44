#include "runtime/control/metrics.hpp"

#include "transport/metrics_server.hpp"

namespace paceline {
namespace {

constexpr std::chrono::seconds reopen_interval{1};

class Exposition {
 public:
  explicit Exposition(const Status& status) : status_(status) {}

  void family(std::string_view name, std::string_view type, std::string_view help) {
    name_ = name;
    text += fmt::format("# HELP paceline_{0} {1}\n# TYPE paceline_{0} {2}\n", name, help, type);
  }
  void value(double number, std::string_view ending = "") {
    text += fmt::format("paceline_{}{} {}\n", name_, ending, number);
  }
  // A worker that has yet to report to this coordinator would seem to have started again from 0.
  void by_worker(const std::function<double(const ProgressReport&)>& number, std::string_view ending = "") {
    for (const Status::Process& process : status_.processes) {
      if (process.kind != RoleKind::worker || process.has_left || process.progress.totals.steps == 0) continue;
      value(number(process.progress), fmt::format("{}{{worker=\"{}\"}}", ending, process.rank));
    }
  }

  std::string text;

 private:
  const Status& status_;
  std::string_view name_;
};

}  // namespace

void MetricsPage::open(const std::string& address) {
  if (address.empty()) return;
  listener_ = serve_metrics(role_.loop(), Address::parse(address), [this] { return text(); });
  role_.log(Severity::info, fmt::format("the metrics are at http://{}/metrics", listener_->address().text()));
}

void MetricsPage::reopen(const std::string& address, const std::string& own_host) {
  if (address.empty()) return;
  addresses_ = {address, Address{own_host, Address::parse(address).port}.text()};
  try_again();
}

void MetricsPage::on_tick(Duration elapsed) {
  since_attempt_ += elapsed;
  if (!listener_ && since_attempt_ >= reopen_interval) try_again();
}

void MetricsPage::try_again() {
  since_attempt_ = {};
  for (const auto& address : addresses_) try {
      return open(address);
    } catch (const Error& error) {
      if (dynamic_cast<const PortBusy*>(&error) == nullptr && &address != &addresses_.back()) continue;
      if (!std::exchange(has_warned_, true))
        role_.log(Severity::warning, fmt::format("there are no metrics for now: {}", error.what()));
      return;
    }
}

std::string MetricsPage::text() {
  const Status status = status_();
  Exposition page(status);
  // The furthest worker may be lost, and a counter must not fall.
  for (const auto& process : status.processes) samples_ = std::max(samples_, process.progress.samples);
  page.family("samples_total", "counter", "Samples that all workers have trained on, since the run began.");
  if (samples_ > 0) page.value(static_cast<double>(samples_));

  page.family("members", "gauge", "Workers and shards in the job.");
  for (const auto kind : {RoleKind::worker, RoleKind::shard}) {
    const auto is_one = [kind](const Status::Process& process) { return process.kind == kind && !process.has_left; };
    page.value(static_cast<double>(std::ranges::count_if(status.processes, is_one)),
               fmt::format("{{role=\"{}\"}}", to_string(kind)));
  }
  page.family("workers_lost_total", "counter", "Workers that died or were evicted.");
  page.value(status.lost);
  page.family("failovers_total", "counter", "Shards and coordinators that were lost, and whose work others took over.");
  page.value(status.shards_lost, "{role=\"shard\"}");
  page.value(status.coordinators_lost, "{role=\"coordinator\"}");
  page.family("partitions_without_backup", "gauge", "Partitions that are to have a backup, and have no whole one.");
  page.value(status.without_backup);

  const auto steps = [](const ProgressReport& report) { return static_cast<double>(report.totals.steps); };
  page.family("worker_step_seconds", "summary", "Time from one step to the next, waits included.");
  page.by_worker([](const ProgressReport& report) { return report.totals.seconds; }, "_sum");
  page.by_worker(steps, "_count");
  page.family("worker_wait_seconds_total", "counter", "Time spent waiting for shards and other workers.");
  page.by_worker([](const ProgressReport& report) { return report.totals.wait_seconds; });
  page.family("worker_staleness_clocks", "summary", "Clocks by which the slowest worker lagged in what a step read.");
  page.by_worker([](const ProgressReport& report) { return static_cast<double>(report.totals.staleness); }, "_sum");
  page.by_worker(steps, "_count");
  page.family("worker_pushed_bytes_total", "counter", "Bytes of updates that were pushed.");
  page.by_worker([](const ProgressReport& report) { return static_cast<double>(report.totals.bytes_pushed); });
  return std::move(page.text);
}

}  // namespace paceline
