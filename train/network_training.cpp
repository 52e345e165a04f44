#include <algorithm>
#include <cmath>
#include <csignal>
#include <numeric>
#include <thread>

#include <fmt/ranges.h>
#include <paceline/run_on.hpp>

#include "base/errors.hpp"
#include "train/saved_model.hpp"
#include "train/stage_schedule.hpp"
#include "train/straggler.hpp"
#include "train/trainer.hpp"
#include "train/training_loop.hpp"
#include "train/vote.hpp"

namespace paceline::train {
namespace {

// A worker is told that its data hardly counts once so many of its pushes in a row were dropped.
constexpr std::uint64_t worrying_drops = 20;

double mean_loss(const models::Score& score) {
  return score.loss / static_cast<double>(std::max<std::uint64_t>(score.samples, 1));
}

// Some of oneDNN's matrix products point the stack pointer into the heap, where a signal's frame would overwrite
// whatever lies below. The threads that this one starts inherit the mask.
void keep_signals_off_this_thread() {
  sigset_t signals;
  sigfillset(&signals);  // On macOS these two are macros.
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&signals, fault);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// Elsewhere no run repeats its bits, and a worker that is interrupted just pushes the steps that it has taken.
bool needs_vote(const Stage& stage) {
  return stage.local_steps > 0 && !stage.streams && stage.consistency.in_rounds && !stage.consistency.quorum &&
         !stage.consistency.plugin;
}

class NetworkTraining final : public TrainingLoop {
 public:
  using TrainingLoop::TrainingLoop;

 private:
  awaitable<std::size_t> prepare() override {
    co_await run_on(compute_, keep_signals_off_this_thread);
    co_await run_on(compute_, [this] {
      trainer_ = std::make_unique<Trainer>(job, worker.rank(), folder, log);
      writer_.set_record(trainer_->problem().dataset);
    });
    log_device(trainer_->device_choice());
    worker.record("classes", fmt::to_string(fmt::join(trainer_->problem().dataset.schema.classes, ", ")));
    worker.record("optimizer", fmt::format("{} at a rate of {:g}", job.optimizer.name, job.optimizer.lr.value_or(0)));
    epoch_samples_ = trainer_->problem().dataset.train.size();
    stages_ = std::make_unique<StageSchedule>(job, epoch_samples_);
    table_ = std::make_unique<Table>(co_await declare_table());
    auto voting = stages_of(job);
    std::erase_if(voting, std::not_fn(needs_vote));
    // Beside the model if it can be, since a broken ring is formed again only if nobody has gone on to a round on
    // shards.
    const bool on_ring = std::ranges::all_of(voting, [](const Stage& each) { return each.consistency.on_ring; });
    if (!voting.empty()) vote_ = std::make_unique<Vote>(co_await Vote::declare(worker, on_ring));
    co_return epoch_samples_;
  }

  awaitable<void> take_turn(const JobStatus& all) override {
    const Table table = *table_;
    status_.planned = all.planned;
    if (std::exchange(planned_, all.planned) != all.planned) co_await bind(table);
    if (!all.progress) co_return co_await begin(table);
    if (!progress_.parts.empty()) co_await take_up_part(table.samples());
    progress_.has_outer_rule = stage().local_steps > 0;
    if (all.test) co_await record_evaluation(all, table.samples());
    follow_schedule(all, table.samples());
    co_await go_on(table);
  }

  // A worker takes the part of its own rank, or else the next that is left over.
  awaitable<void> take_up_part(std::uint64_t samples) {
    auto parts = std::exchange(progress_.parts, {});
    if (stage().local_steps == 0) co_return;
    auto lacking = worker.members();
    std::erase_if(lacking, [&](std::uint32_t rank) { return std::erase(parts, rank) > 0; });
    const auto place = static_cast<std::size_t>(std::ranges::find(lacking, worker.rank()) - lacking.begin());
    try {
      if (place < lacking.size() && place >= parts.size()) throw Error("the checkpoint has fewer workers");
      const auto rank = place < lacking.size() ? parts[place] : worker.rank();
      local_state_ = co_await run_on(compute_, [&] { return read_part(folder, samples, rank); });
    } catch (const Error& error) {
      log(Severity::warning,
          fmt::format("{}; the local optimizer of worker {} starts afresh", error.what(), worker.rank()));
    }
  }

  void write_part() override {
    if (stage().local_steps == 0) return;
    save_part(folder, table_->samples(), worker.rank(), local_state_ ? *local_state_ : trainer_->local_state());
  }

  awaitable<void> go_on(const Table& table) {
    const auto validation = stages_->next_validation(progress_);
    if (planned_ < stages_->index_at(progress_)) return replan(table, stages_->index_at(progress_));
    if (is_at_end()) return conclude();
    if (table.samples() >= std::min(boundary(), validation)) return evaluate(table.samples() >= boundary());
    return train_until(table, std::min({boundary(), validation, stages_->latest_end(progress_)}));
  }

  void follow_schedule(const JobStatus& all, std::uint64_t samples) {
    if (all.validation && samples >= stages_->next_validation(progress_)) {
      progress_.losses.push_back(mean_loss(*all.validation));
      progress_.validated_at = samples;
      if (is_leader()) worker.record("validation loss", progress_.losses.back(), samples);
    }
    // The loss comes first, since it may be what ends the stage.
    while (samples < stages_->next_validation(progress_) && stages_->advance(progress_, samples)) {
      const Switch& change = progress_.switches.back();
      if (!is_leader()) continue;
      const auto news =
          fmt::format("switching to {} at epoch {:.2f}, since {}", change.mode, change.epoch, change.reason);
      log(Severity::info, news);
      worker.mark(news);
    }
  }

  [[nodiscard]] const Stage& stage() const { return stages_->stage(planned_); }
  // With local steps, the workers' own optimizers follow the schedule.
  [[nodiscard]] Schedule table_schedule(const Stage& stage) const {
    return stage.local_steps > 0 ? Schedule{.momentum_warmup_updates = stage.momentum_warmup_updates}
                                 : schedule_of(job, epoch_samples_);
  }

  awaitable<void> replan(const Table& table, std::size_t index) {
    const Stage& next = stages_->stage(index);
    status_.planned = index;
    return worker.replan(table, next.rule, next.consistency, table_schedule(next), take_status());
  }

  void log_device(const models::DeviceChoice& device_choice) const {
    log(Severity::info, fmt::format("worker {} computes on {}", worker.rank(), device_choice.description));
    if (!device_choice.is_shared) return;
    log(Severity::warning,
        fmt::format("worker {} shares its GPU, since its host has more workers than GPUs", worker.rank()));
  }

  awaitable<Table> declare_table() {
    const auto& parameters = trainer_->problem().parameters;
    const auto gpu = trainer_->gpu();
    const auto initial = co_await run_on(
        compute_, [&] { return models::initial_weights(parameters, static_cast<std::uint64_t>(job.train.seed)); });
    std::vector<TensorSpec> tensors;
    tensors.reserve(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      tensors.push_back(
          {parameters[i].name, parameters[i].shape, initial[i], static_cast<std::int32_t>(parameters[i].layer)});
    }
    auto declaring = worker.dense(table_name, tensors, stage().rule, stage().consistency, table_schedule(stage()), gpu);
    const Table table = co_await std::move(declaring);
    co_await bind(table);
    co_return table;
  }

  awaitable<void> bind(Table table) {
    std::vector<models::Binding> bindings(trainer_->problem().parameters.size());
    for (std::size_t i = 0; i < bindings.size(); ++i) bindings[i] = {table.weights(i).data(), table.gradient(i).data()};
    local_state_.reset();
    co_await run_on(compute_, [&] { trainer_->bind(bindings, stage().local_steps > 0); });
  }

  // The leader gives the table the checkpoint's plan at one cut, loads it at the next, and then tells the others where
  // it stands.
  awaitable<void> begin(Table table) {
    if (is_leader() && !informed_ && !saved_) {
      co_await run_on(compute_, [this] { saved_ = newest_checkpoint(folder, log); });
      progress_ = saved_ ? saved_->progress : Progress{job.model.name, job.optimizer.name};
    }
    if (saved_ && planned_ < stages_->index_at(progress_)) {
      co_return co_await replan(table, stages_->index_at(progress_));
    }
    informed_ = informed_ || is_leader();
    auto saved = std::exchange(saved_, std::nullopt);
    if (saved && progress_.has_outer_rule != (stage().local_steps > 0)) {
      for (auto& [name, tensor] : saved->snapshot.tables.at(table_name).tensors) {
        tensor = {std::move(tensor.shape), std::move(tensor.weights)};
      }
    }
    if (saved && vote_) Vote::add_to(saved->snapshot);
    auto turn = saved ? worker.load(std::move(saved->snapshot)) : cut();
    co_await std::move(turn);
  }

  awaitable<void> train_until(Table table, std::uint64_t end) {
    const auto start = Time::now();
    bool saves = false;
    for (bool cut_due = false; !cut_due && table.samples() < end;) {
      if (requests.leaves) co_return;
      saves = call_cut_if_due(saves);
      auto stepping = stage().streams           ? stream_fragment(table, start, end)
                      : stage().local_steps > 0 ? take_local_steps(table, start)
                                                : step(table);
      cut_due = co_await std::move(stepping);
      if (recent_.samples > 0 && show_progress(table.samples(), start, mean_loss(recent_))) recent_ = {};
    }
    co_await end_steps(start, saves);
  }

  // What a step needs to know of the job, read on the loop.
  struct StepContext {
    Share share;
    std::uint64_t clock = 0;
    std::uint64_t samples = 0;
    std::uint64_t all_batches = 0;
  };

  [[nodiscard]] StepContext context_of(const Table& table) const {
    StepContext context{share(), table.clock(), table.samples()};
    for (const auto rank : worker.members()) context.all_batches += batch_of(job, rank);
    return context;
  }

  // On the compute thread, before each step.
  void get_ready(const StepContext& at) {
    const auto batch = batch_of(job, worker.rank());
    const auto taken = trainer_->unpushed_steps();
    trainer_->take_share(at.share, at.samples * batch / at.all_batches + taken * batch);
    const auto number = at.clock * stage().steps_at(0) + taken;
    std::this_thread::sleep_for(straggler_delay(job, worker.rank(), number));
  }

  // Returns whether a cut is due, as does the next.
  awaitable<bool> step(Table table) {
    const StepContext context = context_of(table);
    Step step = table.begin(batch_of(job, worker.rank()));
    const auto score = co_await run_on(compute_, [&] {
      get_ready(context);
      return trainer_->learn([&step](std::size_t parameter) { step.ready(parameter); });
    });
    const auto computed = Time::now();
    const StepResult result = co_await step.finish();
    count_score(score, table);
    co_return count_push(result, computed, table);
  }

  awaitable<void> restore_local_state() {
    if (auto state = std::exchange(local_state_, std::nullopt)) {
      co_await run_on(compute_, [&] { trainer_->restore_local_state(std::move(*state)); });
    }
  }

  awaitable<void> take_local_step(Table table, StepContext at, Time::time_point turn_start) {
    const auto position = [&] { return at.samples + trainer_->unpushed_steps() * at.all_batches; };
    const auto score = co_await run_on(compute_, [&] {
      get_ready(at);
      return trainer_->learn_locally(rate_factor(schedule_of(job, epoch_samples_), position(), at.all_batches));
    });
    count_score(score, table);
    if (show_progress(position(), turn_start, mean_loss(recent_))) recent_ = {};
  }

  awaitable<bool> push_local_steps(Table table, Time::time_point began, Time::time_point computed) {
    Step step = table.begin(batch_of(job, worker.rank()) * trainer_->unpushed_steps(),
                            std::chrono::duration_cast<std::chrono::microseconds>(computed - began));
    co_await run_on(compute_,
                    [&] { trainer_->write_change([&step](std::size_t parameter) { step.ready(parameter); }); });
    const StepResult result = co_await step.finish();
    co_return count_push(result, computed, table);
  }

  awaitable<bool> take_local_steps(Table table, Time::time_point turn_start) {
    const auto began = Time::now();
    const StepContext at = context_of(table);
    co_await restore_local_state();
    const auto is_whole = [this] { return trainer_->unpushed_steps() >= stage().local_steps; };
    for (bool stops = false; !stops && !is_whole(); stops = must_stop() || requests.leaves) {
      co_await take_local_step(table, at, turn_start);
    }
    const auto computed = Time::now();
    if (needs_vote(stage())) {
      const bool is_interrupted = co_await vote_->any(!is_whole() && must_stop());
      if (is_interrupted) {  // Before the cut, which may change the table's weights.
        local_state_ = co_await run_on(compute_, [this] { return trainer_->local_state(); });
        co_return true;
      }
    }
    co_return co_await push_local_steps(table, began, computed);
  }

  // One fragment travels during its share of the local steps. Nothing is on its way when this returns, and the clock
  // says which fragment is next, so a cut changes no bit. At `end`, the table gets all that it lacks.
  awaitable<bool> stream_fragment(Table table, Time::time_point turn_start, std::uint64_t end) {
    const StepContext at = context_of(table);
    co_await restore_local_state();
    const auto steps_sent = trainer_->unpushed_steps();
    const auto fragment = static_cast<std::uint32_t>(at.clock % stage().consistency.fragments);
    std::vector<std::size_t> parameters(trainer_->problem().parameters.size());
    std::iota(parameters.rbegin(), parameters.rend(), 0);
    std::erase_if(parameters, [&](std::size_t parameter) { return table.fragment_of(parameter) != fragment; });
    std::optional<Step> step;
    if (steps_sent > 0) {
      step.emplace(table.begin_fragment(fragment, batch_of(job, worker.rank()) * steps_sent));
      co_await run_on(compute_, [&] {
        trainer_->send_change(parameters, [&step](std::size_t parameter) { step->ready(parameter); });
      });
    }
    for (auto left = stage().steps_at(at.clock); left > 0; left = must_hurry() ? 0 : left - 1)
      co_await take_local_step(table, at, turn_start);
    bool cut_due = false;
    if (step) {
      const auto computed = Time::now();
      const StepResult result = co_await step->finish();
      co_await run_on(compute_, [&] { trainer_->merge(parameters, steps_sent); });
      cut_due = count_push(result, computed, table);
    }
    if (requests.leaves || table.samples() + trainer_->unpushed_steps() * at.all_batches >= end)
      cut_due |= co_await push_local_steps(table, Time::now(), Time::now());
    // The cut brings what a leaver has pushed to the other fragments, and our own weights must move with those.
    if (cut_due && trainer_->unpushed_steps() > 0)
      local_state_ = co_await run_on(compute_, [this] { return trainer_->local_state(); });
    co_return cut_due;
  }

  // Merging a fragment early changes the bits, but that is better than a stop with no checkpoint.
  bool must_hurry() {
    if (must_stop() && !stopping_since_) stopping_since_ = Time::now();
    return requests.leaves || (stopping_since_ && seconds_since(*stopping_since_) > job.checkpoint.grace_seconds / 4);
  }

  void count_score(const models::Score& score, const Table& table) {
    if (!std::isfinite(score.loss)) throw diverged(table.samples());
    status_.since.data_wait_seconds += trainer_->take_data_wait_seconds();
    status_.since.train += score;
    recent_ += score;
  }

  bool count_push(const StepResult& result, Time::time_point computed, const Table& table) {
    if (result.chunks_refused > 0) throw diverged(table.samples());
    Tally& tally = status_.since;
    tally.wait_seconds += seconds_since(computed);
    tally.bytes_pushed += result.bytes_pushed;
    tally.staleness_max = std::max(tally.staleness_max, result.staleness);
    tally.pushes_dropped += result.chunks_dropped > 0 ? 1 : 0;
    if (drops_in_a_row_ < worrying_drops) count_drop(result.chunks_dropped > 0);
    return result.cut_due;
  }

  void count_drop(bool dropped) {
    drops_in_a_row_ = dropped ? drops_in_a_row_ + 1 : 0;
    if (drops_in_a_row_ < worrying_drops) return;
    log(Severity::warning, fmt::format("the last {} pushes of worker {} were dropped, so its part of the data hardly "
                                       "counts; use a mode that keeps late pushes, such as k-async",
                                       worrying_drops, worker.rank()));
  }

  // The cut before this left all workers with the same weights, so they share the samples out. Validation alone is part
  // of a switch's cost, and so counts as training time.
  awaitable<void> evaluate(bool with_test) {
    const auto start = Time::now();
    status_.tested = share();
    co_await run_on(compute_, [this, with_test] {
      const data::Dataset& dataset = trainer_->problem().dataset;
      trainer_->measure_statistics();
      status_.validation = trainer_->score(dataset.validation, status_.tested);
      if (with_test) status_.test = trainer_->score(dataset.test, status_.tested);
    });
    if (!std::isfinite(status_.test.loss + status_.validation.loss)) throw diverged(progress_.last.samples);
    co_await cut();
    if (!with_test) status_.since.train_seconds += seconds_since(start);
  }

  awaitable<void> record_evaluation(const JobStatus& all, std::uint64_t samples) {
    const models::Score test = all.test.value_or(models::Score());
    Metrics metrics = metrics_at(samples);
    metrics.train_loss = mean_loss(std::exchange(progress_.total.train, {}));
    metrics.test_loss = mean_loss(test);
    metrics.test_accuracy = static_cast<double>(test.correct) / static_cast<double>(test.samples);
    if (all.validation) metrics.validation_loss = mean_loss(*all.validation);
    return report(metrics);
  }

  // The trainer has the snapshot's weights.
  std::vector<std::string> write_result(const Snapshot& snapshot) override {
    const Problem& problem = trainer_->problem();
    std::vector<models::SavedTensor> tensors;
    tensors.reserve(problem.parameters.size());
    const auto& saved = snapshot.tables.at(table_name).tensors;
    for (const auto& parameter : problem.parameters) {
      tensors.push_back({parameter.name, parameter.shape, saved.at(parameter.name).weights});
    }
    auto rest = trainer_->measure_statistics();
    for (const auto& statistic : models::statistics_of(problem.architecture)) {
      tensors.push_back({statistic.name, statistic.shape, rest.first(statistic.count())});
      rest = rest.subspan(statistic.count());
    }
    folder.write_model(tensors, metadata_of(job.model.name, problem.dataset.schema));
    return {};
  }

  [[nodiscard]] Error diverged(std::uint64_t samples) const {
    return running_error(
        "training diverged to NaN or infinity on worker {} after {} samples; lower optimizer.lr (now {}), or set "
        "optimizer.warmup_epochs",
        worker.rank(), samples, job.optimizer.lr.value_or(0));
  }

  [[nodiscard]] Summary describe_device() const override {
    const auto gpu_path = table_->gpu_path();
    return {.device = std::string(trainer_->device_choice().backend->device().name()),
            .gpu_path = gpu_path.empty() ? "none" : gpu_path};
  }

  std::unique_ptr<Trainer> trainer_;
  std::unique_ptr<StageSchedule> stages_;
  std::unique_ptr<Table> table_;
  std::unique_ptr<Vote> vote_;
  std::optional<TableState> local_state_;  // From a checkpoint or an interruption, until the next local step.
  std::size_t planned_ = 0;                // The stage whose plan the table has.
  std::optional<Checkpoint> saved_;
  std::optional<Time::time_point> stopping_since_;
  std::uint64_t drops_in_a_row_ = 0;
  models::Score recent_;
};

}  // namespace

std::unique_ptr<TrainingLoop> network_training(WorkerContext context) {
  return std::make_unique<NetworkTraining>(std::move(context));
}

}  // namespace paceline::train
