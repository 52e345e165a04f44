#include "train/training.hpp"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <set>
#include <thread>

#include <boost/asio/thread_pool.hpp>
#include <fmt/format.h>
#include <paceline/run_on.hpp>
#include <paceline/worker.hpp>

#include "base/errors.hpp"
#include "train/course.hpp"
#include "train/scribe.hpp"
#include "train/straggler.hpp"

namespace paceline::train {
namespace {

using boost::asio::awaitable;
using Time = std::chrono::steady_clock;

constexpr std::chrono::milliseconds progress_interval{100};
// A worker is told that its data hardly counts once so many of its pushes in a row were dropped.
constexpr std::uint64_t worrying_drops = 20;

double seconds_since(Time::time_point start) { return std::chrono::duration<double>(Time::now() - start).count(); }

double mean_loss(const models::Score& score) {
  return score.loss / static_cast<double>(std::max<std::uint64_t>(score.samples, 1));
}

// Some of oneDNN's matrix products point the stack pointer into the heap, where a signal's frame would overwrite
// whatever lies below. The threads that this one starts inherit the mask.
void keep_signals_off_this_thread() {
  sigset_t signals;
  ::sigfillset(&signals);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&signals, fault);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// Each turn ends in one cut, and what the next turn does follows from that cut alone. So all workers agree, a late one
// can enter at any cut, and what a lost one left undone is done again.
class Training {
 public:
  Training(Job job, Worker& worker, const Options& options, RunFolder folder, Observer& observer, Requests& requests)
      : job_(std::move(job)),
        worker_(worker),
        log_(options.log),
        folder_(std::move(folder)),
        observer_(observer),
        requests_(requests),
        scribe_(job_, folder_, log_) {
    requests_.on_stop = [this] { worker_.call_cut(); };
  }
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;
  ~Training() { requests_.on_stop = nullptr; }

  awaitable<void> run() {
    co_await run_on(compute_, keep_signals_off_this_thread);
    co_await run_on(compute_, [this] { learner_ = std::make_unique<Learner>(job_, worker_.rank(), folder_); });
    log_seat(learner_->seat());
    epoch_samples_ = learner_->lesson().dataset.train.size();
    total_samples_ = samples_in(job_.train.epochs, epoch_samples_);
    course_ = std::make_unique<Course>(job_, epoch_samples_);
    const Table table = co_await declare_table();
    lost_before_ = worker_.lost();
    while (!requests_.leaves) {
      const Meeting meeting = meeting_of(worker_.states());
      if (meeting.has_saved) break;
      stopping_ = meeting.stops;
      if (std::exchange(planned_, meeting.planned) != meeting.planned) co_await bind(table);
      if (!meeting.progress) {
        co_await begin(table);
        continue;
      }
      progress_ = *meeting.progress;
      progress_.has_outer_rule = stage().local_steps > 0;
      informed_ = true;
      if (is_chief()) co_await run_on(compute_, [this] { scribe_.take_office(progress_.last); });
      if (meeting.test) co_await record_evaluation(meeting, table.samples());
      follow_course(meeting, table.samples());
      co_await take_turn(table);
    }
  }

 private:
  awaitable<void> take_turn(const Table& table) {
    // The boundary may lie behind the last evaluation if the job was resumed with fewer epochs.
    const auto boundary = std::min(total_samples_, (progress_.last.samples / epoch_samples_ + 1) * epoch_samples_);
    const auto validation = course_->next_validation(progress_);
    if (planned_ < course_->index_at(progress_)) return replan(table, course_->index_at(progress_));
    if (stopping_ || progress_.last.samples >= total_samples_) return conclude(table);
    if (table.samples() >= std::min(boundary, validation)) return evaluate(table.samples() >= boundary);
    return train_until(table, std::min({boundary, validation, course_->latest_end(progress_)}));
  }

  void follow_course(const Meeting& meeting, std::uint64_t samples) {
    if (meeting.validation && samples >= course_->next_validation(progress_)) {
      progress_.losses.push_back(mean_loss(*meeting.validation));
      progress_.validated_at = samples;
    }
    // The loss comes first, since it may be what ends the stage.
    while (samples < course_->next_validation(progress_) && course_->advance(progress_, samples)) {
      const Switch& change = progress_.switches.back();
      if (!is_chief()) continue;
      log_(Severity::info,
           fmt::format("switching to {} at epoch {:.2f}, since {}", change.mode, change.epoch, change.reason));
    }
  }

  [[nodiscard]] const Stage& stage() const { return course_->stage(planned_); }
  // With local steps, the workers' own optimizers follow the schedule.
  [[nodiscard]] Schedule table_schedule(const Stage& stage) const {
    return stage.local_steps > 0 ? Schedule() : schedule_of(job_, epoch_samples_);
  }

  awaitable<void> replan(const Table& table, std::size_t index) {
    const Stage& next = course_->stage(index);
    brief_.planned = index;
    return worker_.replan(table, next.rule, next.consistency, table_schedule(next), take_brief());
  }

  [[nodiscard]] Share share() const {
    const auto members = worker_.members();
    return {static_cast<std::size_t>(std::ranges::find(members, worker_.rank()) - members.begin()), members.size()};
  }
  [[nodiscard]] bool must_stop() const { return requests_.stops || worker_.asked_to_stop(); }
  [[nodiscard]] bool is_chief() const { return share().place == 0; }

  void log_seat(const models::Seat& seat) const {
    log_(Severity::info, fmt::format("worker {} computes on {}", worker_.rank(), seat.description));
    if (!seat.is_shared) return;
    log_(Severity::warning,
         fmt::format("worker {} shares its GPU, since its host has more workers than GPUs", worker_.rank()));
  }

  awaitable<Table> declare_table() {
    const auto& parameters = learner_->lesson().parameters;
    const auto gpu = learner_->gpu();
    const auto initial = co_await run_on(
        compute_, [&] { return models::initial_weights(parameters, static_cast<std::uint64_t>(job_.train.seed)); });
    std::vector<TensorSpec> tensors;
    tensors.reserve(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      tensors.push_back(
          {parameters[i].name, parameters[i].shape, initial[i], static_cast<std::int32_t>(parameters[i].layer)});
    }
    auto declaring =
        worker_.dense(table_name, tensors, stage().rule, stage().consistency, table_schedule(stage()), gpu);
    const Table table = co_await std::move(declaring);
    co_await bind(table);
    co_return table;
  }

  awaitable<void> bind(Table table) {
    std::vector<models::Binding> bindings(learner_->lesson().parameters.size());
    for (std::size_t i = 0; i < bindings.size(); ++i) bindings[i] = {table.weights(i).data(), table.gradient(i).data()};
    co_await run_on(compute_, [&] { learner_->bind(bindings, stage().local_steps > 0); });
  }

  // Hands in what has been gathered since the last cut.
  [[nodiscard]] std::string take_brief() {
    Brief brief = std::exchange(brief_, {});
    if (informed_) brief.progress = progress_;
    brief.since.workers_lost = worker_.lost() - std::exchange(lost_before_, worker_.lost());
    brief.planned = std::max(brief.planned, planned_);
    brief.stops = stopping_ || must_stop();
    return text_of(brief);
  }

  awaitable<void> cut() { co_await worker_.cut(take_brief()); }

  awaitable<Snapshot> take_snapshot() { return worker_.snapshot(take_brief(), scribe_.take_spare()); }

  // The chief gives the table the checkpoint's plan at one cut, loads it at the next, and then tells the others where
  // it stands.
  awaitable<void> begin(Table table) {
    if (is_chief() && !informed_ && !saved_) {
      co_await run_on(compute_, [this] { saved_ = newest_checkpoint(folder_, log_); });
      progress_ = saved_ ? saved_->progress : Progress{job_.model.name, job_.optimizer.name};
    }
    if (saved_ && planned_ < course_->index_at(progress_)) {
      co_return co_await replan(table, course_->index_at(progress_));
    }
    informed_ = informed_ || is_chief();
    auto saved = std::exchange(saved_, std::nullopt);
    if (saved && progress_.has_outer_rule != (stage().local_steps > 0)) {
      for (auto& [name, tensor] : saved->snapshot.tables.at(table_name).tensors) {
        tensor = {std::move(tensor.shape), std::move(tensor.weights)};
      }
    }
    auto turn = saved ? worker_.load(std::move(saved->snapshot)) : cut();
    co_await std::move(turn);
  }

  awaitable<void> train_until(Table table, std::uint64_t boundary) {
    const auto start = Time::now();
    bool saves = false;
    for (bool cut_due = false; !cut_due && table.samples() < boundary;) {
      if (requests_.leaves) co_return;
      saves = saves || (is_chief() && scribe_.checkpoint_is_due());
      if (saves || must_stop()) worker_.call_cut();
      cut_due = co_await step(table);
      show_progress(table.samples(), start);
    }
    const auto arrived = Time::now();
    brief_.since.train_seconds += seconds_since(start);
    if (saves && !must_stop()) {
      Snapshot snapshot = co_await take_snapshot();
      auto progress = meeting_of(snapshot.workers).progress.value_or(progress_);
      scribe_.start_checkpoint(std::move(snapshot), std::move(progress));
    } else {
      co_await cut();
    }
    brief_.since.train_seconds = brief_.since.wait_seconds = seconds_since(arrived);
  }

  // What a step needs to know of the job, read on the loop.
  struct Footing {
    Share share;
    std::uint64_t clock = 0;
    std::uint64_t samples = 0;
    std::uint64_t all_batches = 0;
  };

  models::Score compute(const Footing& at, Step& step) {
    const auto rank = worker_.rank();
    learner_->take_share(at.share, at.samples * batch_of(job_, rank) / at.all_batches);
    const std::function<void(std::size_t)> on_ready = [&step](std::size_t parameter) { step.ready(parameter); };
    const auto steps = stage().local_steps;
    if (steps == 0) {
      std::this_thread::sleep_for(straggler_delay(job_, rank, at.clock));
      return learner_->learn(on_ready);
    }
    models::Score score;
    for (std::uint64_t local = 0; local < steps; ++local) {
      std::this_thread::sleep_for(straggler_delay(job_, rank, at.clock * steps + local));
      const double factor =
          rate_factor(schedule_of(job_, epoch_samples_), at.samples + local * at.all_batches, at.all_batches);
      score += learner_->learn_locally(local == 0, factor, local + 1 == steps ? on_ready : nullptr);
    }
    return score;
  }

  // Returns whether a cut is due.
  awaitable<bool> step(Table table) {
    Footing footing{share(), table.clock(), table.samples()};
    for (const auto rank : worker_.members()) footing.all_batches += batch_of(job_, rank);
    Step step = table.begin(batch_of(job_, worker_.rank()) * std::max(stage().local_steps, 1U));
    const auto score = co_await run_on(compute_, [&] { return compute(footing, step); });
    const auto computed = Time::now();
    const StepResult result = co_await step.finish();
    if (!std::isfinite(score.loss) || result.chunks_refused > 0) throw diverged(table.samples());
    Tally& tally = brief_.since;
    tally.wait_seconds += seconds_since(computed);
    tally.data_wait_seconds += learner_->take_data_wait_seconds();
    tally.train += score;
    tally.bytes_pushed += result.bytes_pushed;
    tally.staleness_max = std::max(tally.staleness_max, result.staleness);
    tally.pushes_dropped += result.chunks_dropped > 0 ? 1 : 0;
    if (drops_in_a_row_ < worrying_drops) count_drop(result.chunks_dropped > 0);
    recent_ += score;
    co_return result.cut_due;
  }

  void count_drop(bool dropped) {
    drops_in_a_row_ = dropped ? drops_in_a_row_ + 1 : 0;
    if (drops_in_a_row_ < worrying_drops) return;
    log_(Severity::warning, fmt::format("the last {} pushes of worker {} were dropped, so its part of the data hardly "
                                        "counts; use a mode that keeps late pushes, such as k-async",
                                        worrying_drops, worker_.rank()));
  }

  // The cut before this left all workers with the same weights, so they share the samples out. Validation alone is part
  // of a switch's cost, and so counts as training time.
  awaitable<void> evaluate(bool with_test) {
    const auto start = Time::now();
    brief_.tested = share();
    co_await run_on(compute_, [this, with_test] {
      const data::Dataset& dataset = learner_->lesson().dataset;
      learner_->measure_statistics();
      brief_.validation = learner_->score(dataset.validation, brief_.tested);
      if (with_test) brief_.test = learner_->score(dataset.test, brief_.tested);
    });
    if (!std::isfinite(brief_.test.loss + brief_.validation.loss)) throw diverged(progress_.last.samples);
    co_await cut();
    if (!with_test) brief_.since.train_seconds += seconds_since(start);
  }

  awaitable<void> record_evaluation(const Meeting& meeting, std::uint64_t samples) {
    const models::Score test = meeting.test.value_or(models::Score());
    const std::uint64_t whole_epochs = samples / epoch_samples_;
    progress_.last = {.epoch = samples >= total_samples_ ? job_.train.epochs : static_cast<double>(whole_epochs),
                      .samples = samples,
                      .train_seconds = progress_.total.train_seconds,
                      .train_loss = mean_loss(std::exchange(progress_.total.train, {})),
                      .test_loss = mean_loss(test),
                      .test_accuracy = static_cast<double>(test.correct) / static_cast<double>(test.samples),
                      .validation_loss = meeting.validation ? mean_loss(*meeting.validation) : -1};
    if (!scribe_.is_in_office()) co_return;
    co_await run_on(compute_, [this] { scribe_.write_metrics(progress_.last); });
    observer_.on_evaluation(progress_.last);
  }

  // The chief takes a snapshot at one cut, and says at the next that all is written.
  awaitable<void> conclude(Table table) {
    if (is_chief() && !last_snapshot_) {
      last_snapshot_ = co_await take_snapshot();
      co_return;
    }
    if (last_snapshot_) {
      const bool finished = progress_.last.samples >= total_samples_;
      const Summary summary = summarise(table);
      if (stopping_) observer_.on_saving();
      const bool saved = co_await run_on(compute_, [&] {
        scribe_.start_checkpoint(std::move(*last_snapshot_), progress_);
        const bool is_written = scribe_.finish_checkpoint();
        if (finished) scribe_.write_model(*learner_);
        if (finished) scribe_.write_summary(summary);
        return is_written;
      });
      if (finished) observer_.on_summary(summary);
      if (!finished && saved) log_(Severity::info, fmt::format("saved a checkpoint at {} samples", table.samples()));
      brief_.has_saved = true;
    }
    co_await cut();
  }

  void show_progress(std::uint64_t samples, Time::time_point turn_start) {
    if (Time::now() - shown_at_ < progress_interval || !is_chief()) return;
    shown_at_ = Time::now();
    observer_.on_progress({.epoch = static_cast<double>(samples) / static_cast<double>(epoch_samples_),
                           .samples = samples,
                           .train_seconds = progress_.total.train_seconds + seconds_since(turn_start),
                           .train_loss = mean_loss(std::exchange(recent_, {}))});
  }

  [[nodiscard]] Error diverged(std::uint64_t samples) const {
    return running_error(
        "training diverged to NaN or infinity on worker {} after {} samples; lower optimizer.lr (now {}), or set "
        "optimizer.warmup_epochs",
        worker_.rank(), samples, job_.optimizer.lr.value_or(0));
  }

  [[nodiscard]] Summary summarise(const Table& table) const {
    std::set<std::string_view> transports;
    for (const auto transport : worker_.transports()) transports.insert(to_string(transport));
    const Tally& total = progress_.total;
    const auto gpu_path = table.gpu_path();
    return {.last = progress_.last,
            .transport = transports.empty() ? "none" : fmt::format("{}", fmt::join(transports, "+")),
            .device = std::string(learner_->seat().backend->device().name()),
            .gpu_path = gpu_path.empty() ? "none" : gpu_path,
            .staleness_max = total.staleness_max,
            .wait_fraction = std::min(1.0, total.wait_seconds / total.worker_seconds),
            .data_wait_fraction = total.data_wait_seconds / total.worker_seconds,
            .bytes_pushed = total.bytes_pushed,
            .workers_lost = total.workers_lost,
            .pushes_dropped = total.pushes_dropped,
            .switches = progress_.switches};
  }

  Job job_;
  Worker& worker_;
  LogSink log_;
  RunFolder folder_;
  Observer& observer_;
  Requests& requests_;
  Scribe scribe_;
  std::unique_ptr<Learner> learner_;
  boost::asio::thread_pool compute_{1};
  std::size_t epoch_samples_ = 0;
  std::uint64_t total_samples_ = 0;

  std::unique_ptr<Course> course_;
  std::size_t planned_ = 0;  // The stage whose plan the table has.
  std::optional<Checkpoint> saved_;
  std::uint64_t drops_in_a_row_ = 0;
  Progress progress_;
  bool informed_ = false;  // Whether that is the job's.
  bool stopping_ = false;
  Brief brief_;
  std::uint32_t lost_before_ = 0;
  std::optional<Snapshot> last_snapshot_;
  models::Score recent_;
  Time::time_point shown_at_;
};

}  // namespace

awaitable<void> run_training_worker(Job job, Options options, RunFolder folder, Observer& observer,
                                    Requests& requests) {
  Worker worker = co_await Worker::join(options);
  boost::asio::co_spawn(co_await boost::asio::this_coro::executor, worker.ended(),
                        [&observer](const std::exception_ptr& failure) {
                          if (failure) observer.on_failure(failure);
                        });
  Training training(std::move(job), worker, options, std::move(folder), observer, requests);
  std::exception_ptr failure;
  try {
    co_await training.run();
  } catch (const std::bad_alloc&) {
    worker.abort(fmt::format("worker {} ran out of memory; lower train.batch or cluster.workers", worker.rank()));
  } catch (const Error& error) {
    failure = std::current_exception();
    worker.abort(error.what(), error.kind());
  } catch (const std::exception& error) {
    failure = std::current_exception();
    worker.abort(error.what());
  }
  try {
    co_await worker.leave();
    co_return;
  } catch (const Error&) {
    if (!failure) failure = std::current_exception();
  }
  std::rethrow_exception(failure);
}

}  // namespace paceline::train
