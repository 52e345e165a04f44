// `paceline simulate`: what each mode and shard count would give, before there is a cluster.

#include <algorithm>
#include <cmath>
#include <random>

#include <nlohmann/json.hpp>

#include "app/preflight.hpp"
#include "report/log_reader.hpp"
#include "runtime/consistency/cluster_model.hpp"
#include "train/job/job_file.hpp"
#include "train/job/stages.hpp"
#include "train/straggler.hpp"

namespace paceline::app {
namespace {

namespace fs = std::filesystem;
using OrderedJson = nlohmann::ordered_json;
using StepSeconds = std::function<double(Rank, std::uint64_t step)>;

// About ten minutes of simulating.
constexpr double most_steps = 1e9;
// Of one worker's log; the rest is not used.
constexpr std::size_t most_recorded_steps = 10'000'000;

// Local steps share their clock's time evenly.
std::vector<double> steps_in(const fs::path& log, std::size_t batch) {
  std::vector<double> seconds;
  const RoleLog recorded = read_role_log(log);
  if (recorded.bad_lines > 0) throw input_error("{}/{}", log.parent_path().string(), recorded.first_fault);
  for (const auto& pause : recorded.pauses) {
    if (pause.kind != RoleLog::Pause::Kind::step || pause.table != 0) continue;
    const auto steps = std::max<std::size_t>(pause.samples / batch, 1);
    if (steps > most_recorded_steps - seconds.size()) break;
    const std::chrono::duration<double> compute = std::max(pause.compute, Microseconds(1));
    seconds.insert(seconds.end(), steps, compute.count() / static_cast<double>(steps));
  }
  if (seconds.empty()) throw input_error("{} holds no step", log.string());
  return seconds;
}

// Beyond the run's own workers, each replays one of them from another point.
StepSeconds replay(const fs::path& run) {
  const train::Job job = train::load_job(train::RunFolder::existing(run).job_file());
  std::vector<std::vector<double>> logs;
  logs.reserve(static_cast<std::size_t>(job.cluster.workers));
  for (std::uint32_t rank = 0; rank < job.cluster.workers; ++rank) {
    logs.push_back(steps_in(run / "events" / fmt::format("worker-{}.jsonl", rank), train::batch_of(job, rank)));
  }
  return [logs = std::move(logs)](Rank rank, std::uint64_t step) {
    const auto& log = logs[rank.value % logs.size()];
    return log[(step + rank.value / logs.size() * 7919) % log.size()];
  };
}

StepSeconds drawn(const SimulateArguments& arguments, const train::Job& job) {
  const double sigma = std::sqrt(std::log1p(arguments.spread * arguments.spread));
  return [&arguments, &job, random = std::mt19937_64(job.train.seed),
          lognormal = std::lognormal_distribution(-sigma * sigma / 2, sigma)](Rank rank, std::uint64_t step) mutable {
    double factor = 1;
    if (arguments.distribution == "exponential") factor = std::exponential_distribution()(random);
    if (arguments.distribution == "lognormal") factor = lognormal(random);
    return (factor * arguments.step_ms + train::straggler_delay(job, rank.value, step).count()) / 1000;
  };
}

// Each stage runs until its latest point.
OrderedJson simulate(const train::Job& job, ClusterModel cluster, StepSeconds step_seconds) {
  Forecast total;
  double steps = 0;
  double start = 0;
  const auto clocks = static_cast<double>(cluster.clocks);
  for (const train::Stage& stage : train::stages_of(job)) {
    const double each = std::max(stage.local_steps, 1U) / (stage.streams ? stage.consistency.fragments : 1.0);
    const double share = std::max(stage.latest - start, 0.0);
    start += share;
    cluster.clocks = static_cast<std::uint64_t>(std::ceil(share * clocks / each - 1e-9));
    cluster.streams = stage.streams;
    cluster.step_seconds = [&](Rank rank, Clock clock) {
      double seconds = 0;
      const auto first = clock.value * stage.steps_at(0);
      for (std::uint64_t step = 0; step < stage.steps_at(clock.value); ++step)
        seconds += step_seconds(rank, first + step);
      return seconds;
    };
    const Forecast part =
        forecast(cluster, stage.consistency, make_policy(stage.consistency, train::options_of(job).plugins));
    steps += static_cast<double>(part.pushes) * each;
    total += part;
  }
  const auto ratio = [](auto part, auto whole) { return static_cast<double>(part) / static_cast<double>(whole); };
  return {{"steps_per_second", steps / total.seconds},
          {"updates_per_second", ratio(total.updates, total.seconds)},
          {"wait_fraction", total.wait_seconds / (total.wait_seconds + total.compute_seconds)},
          {"dropped_fraction", ratio(total.dropped, total.pushes)},
          {"staleness_mean", ratio(total.staleness_sum, std::max<std::uint64_t>(total.reads, 1))},
          {"staleness_max", total.staleness_max}};
}

std::string row_of(const OrderedJson& result) {
  const auto number = [&](const char* name) { return result[name].get<double>(); };
  return fmt::format("{:<16} {:>6} {:>11.1f} {:>11.1f} {:>7.1f}% {:>7.1f}% {:>10.2f} {:>7.0f}",
                     result["mode"].get<std::string>(), result["shards"].get<int>(), number("steps_per_second"),
                     number("updates_per_second"), 100 * number("wait_fraction"), 100 * number("dropped_fraction"),
                     number("staleness_mean"), number("staleness_max"));
}

ClusterModel cluster_for(const SimulateArguments& arguments, const train::Job& job) {
  std::error_code none;
  const auto saved = arguments.run.empty() ? 0 : fs::file_size(fs::path(arguments.run) / "model.safetensors", none);
  const ClusterModel cluster{
      .workers = static_cast<std::uint32_t>(job.cluster.workers),
      .model_bytes = 1e6 * arguments.model_mb.value_or(saved > 0 && !none ? static_cast<double>(saved) / 1e6 : 100),
      .bytes_per_second = arguments.link_gbit * 1e9 / 8,
      .latency_seconds = arguments.latency_us / 1e6,
      .clocks = arguments.clocks,
      .cancels_late = arguments.cancels_late};
  if (static_cast<double>(cluster.clocks) * cluster.workers <= most_steps) return cluster;
  throw input_error("--clocks times the workers may be at most {:g}", most_steps);
}

}  // namespace

int simulate_command(const SimulateArguments& arguments) {
  const auto job_file = arguments.run.empty() || !arguments.job_file.empty()
                            ? fs::path(arguments.job_file)
                            : train::RunFolder::existing(arguments.run).job_file();
  train::Job job = train::load_job(job_file, arguments.overrides, arguments.workers);
  const StepSeconds recorded = arguments.run.empty() ? nullptr : replay(arguments.run);
  ClusterModel cluster = cluster_for(arguments, job);
  std::vector<std::string> lines;
  for (const auto& mode : arguments.modes.empty() ? std::vector<std::string>{""} : arguments.modes) {
    if (!mode.empty()) {
      job.consistency.mode = mode;
      job.consistency.plugin.clear();
      job.stages.clear();
    }
    require_sound_plans(job);
    const bool has_shards = train::options_of(job).shards > 0;
    for (const auto shards : arguments.shards.empty() ? std::vector{train::options_of(job).shards} : arguments.shards) {
      cluster.shards = has_shards ? shards : 0;
      const auto stages = train::stages_of(job);
      OrderedJson result{{"mode", stages.size() == 1   ? stages.front().mode
                                  : job.stages.empty() ? job.consistency.mode
                                                       : "stages"},
                         {"shards", cluster.shards}};
      result.update(simulate(job, cluster, recorded ? recorded : drawn(arguments, job)));
      lines.push_back(arguments.json ? result.dump(-1, ' ', false, OrderedJson::error_handler_t::replace)
                                     : row_of(result));
      if (!has_shards) break;
    }
  }
  Console console;
  if (!arguments.json) {
    console.line(fmt::format("{} workers, a model of {:.3g} MB, links of {:g} Gbit/s, {} clocks", cluster.workers,
                             cluster.model_bytes / 1e6, arguments.link_gbit, cluster.clocks));
    console.line("mode             shards     steps/s   updates/s  waiting  dropped  staleness    most");
  }
  for (const auto& line : lines) console.line(line);
  return status_done;
}

}  // namespace paceline::app
