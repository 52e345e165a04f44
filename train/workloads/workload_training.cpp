#include <cmath>

#include <paceline/run_on.hpp>

#include "base/errors.hpp"
#include "train/job/stages.hpp"
#include "train/straggler.hpp"
#include "train/training_loop.hpp"
#include "train/workloads/workload.hpp"

namespace paceline::train {
namespace {

// Whenever the workers' parts do not cover the items, as at the start or when one has come or gone, the leader repairs
// the tables and all take new parts.
class WorkloadTraining final : public TrainingLoop {
 public:
  using TrainingLoop::TrainingLoop;

 private:
  awaitable<std::size_t> prepare() override {
    // The launcher has said all that there is to say of the data.
    co_await run_on(compute_, [this] { workload_ = make_workload(job, [](Severity, std::string_view) {}); });
    const Consistency consistency = stages_of(job).front().consistency;
    co_await workload_->declare(worker, consistency);
    co_return workload_->items();
  }

  awaitable<void> take_turn(const JobStatus& all) override {
    if (!all.is_dealt) {
      status_.held = {};
      if (all.is_sound) return take_part();
      return is_leader() && !status_.is_sound ? repair() : cut();
    }
    if (is_at_end()) return conclude();
    if (workload_->samples() < boundary()) return train();
    return is_leader() ? evaluate() : cut();
  }

  awaitable<void> take_part() {
    status_.held = share();
    status_.is_sound = true;
    co_await workload_->take_part(status_.held, batch_of(job, worker.rank()), compute_);
    co_await cut();
  }

  awaitable<void> repair() {
    if (informed_ && !tables_) {
      tables_ = co_await take_snapshot();
      co_return;
    }
    Snapshot snapshot = std::exchange(tables_, std::nullopt).value_or(Snapshot());
    co_await run_on(compute_, [&] {
      if (!informed_) snapshot = newest_snapshot();
      workload_->repair(snapshot.sparse_tables[table_name], snapshot.sparse_tables[own_table_name]);
    });
    informed_ = status_.is_sound = true;
    auto loading = worker.load(std::move(snapshot));
    co_await std::move(loading);
  }

  Snapshot newest_snapshot() {
    auto saved = newest_checkpoint(folder, log);
    progress_ = saved ? saved->progress : Progress{.model = job.model.name, .workload = workload_->description()};
    return saved ? std::move(saved->snapshot) : Snapshot();
  }

  awaitable<void> train() {
    const auto start = Time::now();
    const auto end = boundary();
    const Schedule schedule = schedule_of(job, epoch_samples_);
    tables_.reset();
    status_.is_sound = false;
    bool saves = false;
    for (bool cut_due = false; !cut_due && workload_->samples() < end && !requests.leaves;) {
      saves = call_cut_if_due(saves);
      if (share() != status_.held) worker.call_cut();
      const auto batch = status_.held.parts == 0 ? 0 : batch_of(job, worker.rank());
      const Workload::Moment moment{batch, rate_factor(schedule, workload_->samples(), batch),
                                    straggler_delay(job, worker.rank(), workload_->clocks())};
      const auto [result, wait_seconds] = co_await workload_->step(moment, compute_);
      if (result.rows_refused > 0) throw diverged();
      Tally& tally = status_.since;
      tally.wait_seconds += wait_seconds;
      tally.bytes_pushed += result.bytes_pushed;
      tally.staleness_max = std::max(tally.staleness_max, result.staleness);
      cut_due = result.cut_due;
      show_progress(workload_->samples(), start, progress_.last.objective);
    }
    const auto bytes = co_await workload_->write_part_back(compute_);
    status_.since.bytes_pushed += bytes;
    if (!requests.leaves) co_await end_steps(start, saves);
  }

  // The others take the result from the leader's status.
  awaitable<void> evaluate() {
    if (!tables_) {
      tables_ = co_await take_snapshot();
      co_return;
    }
    const auto& tables = tables_->sparse_tables;
    const auto score =
        co_await run_on(compute_, [&] { return workload_->score(tables.at(table_name), tables.at(own_table_name)); });
    if (!std::isfinite(score.objective)) throw diverged();
    Metrics metrics = metrics_at(workload_->samples());
    metrics.train_loss = metrics.objective = score.objective;
    metrics.test_loss = score.test_loss.value_or(-1);
    metrics.clocks = workload_->clocks();
    co_await report(metrics);
    co_await cut();
  }

  std::vector<std::string> write_result(const Snapshot& snapshot) override {
    return workload_->save(snapshot.sparse_tables.at(table_name), snapshot.sparse_tables.at(own_table_name), folder);
  }

  [[nodiscard]] Summary describe_device() const override { return {.device = "cpu", .gpu_path = "none"}; }

  [[nodiscard]] Error diverged() const {
    return running_error(
        "training diverged to NaN or infinity on worker {} after {} samples; {}, or lower train.batch "
        "or consistency.staleness",
        worker.rank(), workload_->samples(), job.model.name == "mf" ? "lower optimizer.lr" : "raise model.damping");
  }

  std::unique_ptr<Workload> workload_;
  std::optional<Snapshot> tables_;  // The leader's, for as long as nobody has pushed since.
};

}  // namespace

std::unique_ptr<TrainingLoop> workload_training(WorkerContext context) {
  return std::make_unique<WorkloadTraining>(std::move(context));
}

}  // namespace paceline::train
