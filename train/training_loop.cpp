#include "train/training_loop.hpp"

#include <algorithm>
#include <set>

#include <boost/asio/this_coro.hpp>
#include <fmt/ranges.h>
#include <paceline/run_on.hpp>

#include "base/errors.hpp"

namespace paceline::train {

TrainingLoop::TrainingLoop(WorkerContext context) : WorkerContext(std::move(context)), writer_(job, folder, log) {
  requests.on_stop = [this] { worker.call_cut(); };
}

awaitable<void> TrainingLoop::run() {
  epoch_samples_ = co_await prepare();
  total_samples_ = samples_in(job.train.epochs, epoch_samples_);
  record_facts();
  while (!requests.leaves) {
    const JobStatus all = co_await job_status();
    if (all.has_saved) break;
    stopping_ = all.stops;
    lost_counted_ = std::max(lost_counted_, all.lost_counted);
    if (all.progress) {
      progress_ = *all.progress;
      informed_ = true;
      if (!before_start_ && !is_late_) before_start_.emplace(requests.before_start).raise_to(progress_.total.setbacks);
      if (is_leader()) co_await run_on(compute_, [this] { writer_.become_leader(progress_.last); });
    }
    auto turn = all.saves && !stopping_ ? save() : take_turn(all);
    co_await std::move(turn);
  }
  co_await run_on(compute_, [this] { writer_.finish_checkpoint(); });
}

awaitable<JobStatus> TrainingLoop::job_status() {
  auto reducing = worker.reduce([](const auto& statuses) { return text_of(job_status_of(statuses)); });
  co_return job_status_in(co_await std::move(reducing));
}

void TrainingLoop::record_facts() {
  worker.record("model", job.model.name);
  worker.record("device", describe_device().device);
  worker.record("data", job.data.path);
  worker.record("batch", fmt::to_string(job.train.batch));
  if (job.straggler.kind == "none") return;
  worker.record("straggler", fmt::format("{}, {:g} ms", job.straggler.kind, job.straggler.delay_ms));
}

void TrainingLoop::record_metrics(const Metrics& metrics) {
  const auto record = [&](std::string_view name, double value) {
    if (value >= 0) worker.record(name, value, metrics.samples);
  };
  record("objective", metrics.objective);
  record("test loss", metrics.test_loss);
  if (metrics.objective < 0) record("test accuracy", metrics.test_accuracy);
}

void TrainingLoop::mark_checkpoint(const Snapshot& snapshot) {
  worker.mark(fmt::format("checkpoint at {} samples", samples_of(snapshot)));
}

Share TrainingLoop::share() const {
  const auto members = worker.members();
  return {static_cast<std::size_t>(std::ranges::find(members, worker.rank()) - members.begin()), members.size()};
}

// It may lie behind the last evaluation if the job was resumed with fewer epochs.
std::uint64_t TrainingLoop::boundary() const {
  return std::min(total_samples_, (progress_.last.samples / epoch_samples_ + 1) * epoch_samples_);
}

Metrics TrainingLoop::metrics_at(std::uint64_t samples) const {
  const std::uint64_t whole_epochs = samples / epoch_samples_;
  return {.epoch = samples >= total_samples_ ? job.train.epochs : static_cast<double>(whole_epochs),
          .samples = samples,
          .train_seconds = progress_.total.train_seconds};
}

std::string TrainingLoop::take_status() {
  WorkerStatus status =
      std::exchange(status_, {.planned = status_.planned, .held = status_.held, .is_sound = status_.is_sound});
  if (informed_) status.progress = progress_;
  if (before_start_) {
    const auto [shards, coordinators, stall] = worker.failovers();
    status.since.setbacks = {before_start_->shards_lost + shards, before_start_->coordinators_lost + coordinators,
                             before_start_->samples_redone, stall};
  }
  status.since.sent_encrypted = worker.encrypted() == true;
  status.since.sent_in_clear = worker.encrypted() == false;
  status.lost = worker.lost();
  status.lost_counted = lost_counted_;
  status.stops = stopping_ || must_stop();
  return text_of(status);
}

awaitable<void> TrainingLoop::cut() { co_await worker.cut(take_status()); }

awaitable<Snapshot> TrainingLoop::take_snapshot() { return worker.snapshot(take_status()); }

bool TrainingLoop::call_cut_if_due(bool saves) {
  saves = saves || (is_leader() && writer_.checkpoint_is_due());
  if (saves || must_stop()) worker.call_cut();
  return saves;
}

awaitable<void> TrainingLoop::end_steps(Time::time_point start, bool saves) {
  const auto arrived = Time::now();
  status_.since.train_seconds += seconds_since(start);
  status_.saves = saves;
  co_await cut();
  status_.since.train_seconds = status_.since.wait_seconds = seconds_since(arrived);
}

awaitable<void> TrainingLoop::save_own_part() {
  try {
    co_await run_on(compute_, [this] { write_part(); });
  } catch (const Error& error) {
    status_.failure = error.what();
  }
}

Progress TrainingLoop::progress_in(const JobStatus& all) const {
  Progress progress = all.progress.value_or(progress_);
  if (progress.has_outer_rule) progress.parts = all.ranks;
  return progress;
}

// The parts are on disk before the checkpoint that names them.
awaitable<void> TrainingLoop::save() {
  const auto start = Time::now();
  co_await save_own_part();
  if (is_leader()) {
    co_await run_on(compute_, [this] { writer_.finish_checkpoint(); });
    auto pinning = is_workload(job.model.name) ? worker.pin(take_status()) : worker.pin(take_status(), {table_name});
    Pin pin = co_await std::move(pinning);
    const JobStatus all = co_await job_status();
    if (!all.failure.empty())
      log(Severity::warning, fmt::format("{}; the checkpoint lacks that worker's local optimizer", all.failure));
    mark_checkpoint(pin.outline());
    const auto loop = co_await boost::asio::this_coro::executor;
    writer_.start_checkpoint(loop, std::move(pin), progress_in(all));
  } else {
    co_await cut();
  }
  status_.since.train_seconds = status_.since.wait_seconds = seconds_since(start);
}

awaitable<void> TrainingLoop::report(Metrics metrics) {
  progress_.last = metrics;
  if (!writer_.is_leader()) co_return;
  record_metrics(metrics);
  co_await run_on(compute_, [this] { writer_.write_metrics(progress_.last); });
  observer.on_evaluation(progress_.last);
}

awaitable<void> TrainingLoop::conclude() {
  if (!std::exchange(has_last_part_, true)) co_await save_own_part();
  if (is_leader() && !last_snapshot_) {
    last_snapshot_ = co_await take_snapshot();
    last_status_ = co_await job_status();
    co_return;
  }
  if (last_snapshot_) co_await write_last_files(std::move(*last_snapshot_));
  co_await cut();
}

// The model is written even if the checkpoint is not, but the run then has no summary, and fails.
awaitable<void> TrainingLoop::write_last_files(Snapshot snapshot) {
  const bool finished = progress_.last.samples >= total_samples_;
  const auto samples = samples_of(snapshot);
  const Summary summary = summarise();
  auto failure = last_status_.failure;
  mark_checkpoint(snapshot);
  if (stopping_) observer.on_saving();
  std::vector<std::string> findings;
  co_await run_on(compute_, [&] {
    try {
      writer_.write_checkpoint(snapshot, progress_in(last_status_));
    } catch (const Error& error) {
      failure = error.what();
    }
    if (finished) findings = write_result(snapshot);
    if (finished && failure.empty()) folder.write_summary(summary);
  });
  for (const auto& line : findings) log(Severity::info, line);
  if (finished && !failure.empty())
    throw running_error("{}; the model is written, but the run's last state is not", failure);
  if (finished) {
    observer.on_summary(summary);
  } else if (failure.empty()) {
    log(Severity::info, fmt::format("saved a checkpoint at {} samples", samples));
  } else {
    writer_.warn_of_failure(failure);
  }
  status_.has_saved = true;
}

bool TrainingLoop::show_progress(std::uint64_t samples, Time::time_point turn_start, double loss) {
  constexpr std::chrono::milliseconds interval{100};
  if (Time::now() - shown_at_ < interval || !is_leader()) return false;
  shown_at_ = Time::now();
  if (!is_workload(job.model.name)) worker.record("train loss", loss, samples);
  observer.on_progress({.epoch = static_cast<double>(samples) / static_cast<double>(epoch_samples_),
                        .samples = samples,
                        .train_seconds = progress_.total.train_seconds + seconds_since(turn_start),
                        .train_loss = loss});
  return true;
}

Summary TrainingLoop::summarise() const {
  std::set<std::string_view> transports;
  for (const auto transport : worker.transports()) transports.insert(to_string(transport));
  const Tally& total = progress_.total;
  Summary summary = describe_device();
  summary.last = progress_.last;
  summary.transport = transports.empty() ? "none" : fmt::format("{}", fmt::join(transports, "+"));
  summary.encrypted = total.sent_encrypted && !total.sent_in_clear;
  summary.staleness_max = total.staleness_max;
  summary.wait_fraction = std::min(1.0, total.wait_seconds / total.worker_seconds);
  summary.data_wait_fraction = total.data_wait_seconds / total.worker_seconds;
  summary.bytes_pushed = total.bytes_pushed;
  summary.workers_lost = total.workers_lost;
  summary.setbacks = total.setbacks;
  summary.pushes_dropped = total.pushes_dropped;
  summary.switches = progress_.switches;
  return summary;
}

}  // namespace paceline::train
