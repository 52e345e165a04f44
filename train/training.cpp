#include "train/training.hpp"

#include <algorithm>
#include <cmath>
#include <set>
#include <thread>

#include <boost/asio/thread_pool.hpp>
#include <fmt/format.h>
#include <paceline/run_on.hpp>
#include <paceline/worker.hpp>

#include "base/errors.hpp"
#include "train/scribe.hpp"
#include "train/straggler.hpp"

namespace paceline::train {
namespace {

using boost::asio::awaitable;
using Time = std::chrono::steady_clock;

constexpr std::chrono::milliseconds progress_interval{100};

double seconds_since(Time::time_point start) { return std::chrono::duration<double>(Time::now() - start).count(); }

double mean_loss(const models::Score& score) {
  return score.loss / static_cast<double>(std::max<std::uint64_t>(score.samples, 1));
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
    co_await run_on(compute_, [this] { learner_ = std::make_unique<Learner>(job_, worker_.rank()); });
    log_seat(learner_->seat());
    epoch_samples_ = learner_->lesson().dataset.train.size();
    total_samples_ = samples_in(job_.train.epochs, epoch_samples_);
    const Table table = co_await declare_table();
    lost_before_ = worker_.lost();
    while (!requests_.leaves) {
      const Meeting meeting = meeting_of(worker_.states());
      if (meeting.has_saved) break;
      stopping_ = meeting.stops;
      if (!meeting.progress) {
        co_await begin();
        continue;
      }
      progress_ = *meeting.progress;
      informed_ = true;
      if (is_chief()) co_await run_on(compute_, [this] { scribe_.take_office(progress_.last); });
      if (meeting.test) co_await record_evaluation(*meeting.test, table.samples());
      // The boundary may lie behind the last evaluation if the job was resumed with fewer epochs.
      const auto boundary = std::min(total_samples_, (progress_.last.samples / epoch_samples_ + 1) * epoch_samples_);
      if (stopping_ || progress_.last.samples >= total_samples_) {
        co_await conclude(table);
      } else if (table.samples() >= boundary) {
        co_await evaluate();
      } else {
        co_await train_until(table, boundary);
      }
    }
  }

 private:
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
    const Table table = co_await worker_.dense(table_name, tensors, rule_of(job_), consistency_of(job_),
                                               schedule_of(job_, epoch_samples_), gpu);

    std::vector<models::Binding> bindings(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i)
      bindings[i] = {table.weights(i).data(), table.gradient(i).data()};
    co_await run_on(compute_, [&] { learner_->bind(bindings); });
    co_return table;
  }

  // Hands in what has been gathered since the last cut.
  [[nodiscard]] std::string take_brief() {
    Brief brief = std::exchange(brief_, {});
    if (informed_) brief.progress = progress_;
    brief.since.workers_lost = worker_.lost() - std::exchange(lost_before_, worker_.lost());
    brief.stops = stopping_ || must_stop();
    return text_of(brief);
  }

  awaitable<void> cut() { co_await worker_.cut(take_brief()); }

  awaitable<Snapshot> take_snapshot() { return worker_.snapshot(take_brief(), scribe_.take_spare()); }

  // The chief loads the checkpoint at one cut, and tells the others where it stands at the next.
  awaitable<void> begin() {
    std::optional<Checkpoint> saved;
    if (is_chief() && !std::exchange(informed_, true)) {
      co_await run_on(compute_, [&] { saved = newest_checkpoint(folder_, log_); });
      progress_ = saved ? saved->progress : Progress{job_.model.name, job_.optimizer.name};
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

  // Returns whether a cut is due.
  awaitable<bool> step(Table table) {
    const auto delay = straggler_delay(job_, worker_.rank(), table.clock());
    const Share ours = share();
    const auto samples = table.samples();
    Step step = table.begin(static_cast<std::uint64_t>(job_.train.batch));
    const auto score = co_await run_on(compute_, [&] {
      learner_->take_share(ours, samples);
      std::this_thread::sleep_for(delay);
      return learner_->learn([&step](std::size_t parameter) { step.ready(parameter); });
    });
    const auto computed = Time::now();
    const StepResult result = co_await step.finish();
    if (!std::isfinite(score.loss) || result.chunks_refused > 0) throw diverged(table.samples());
    Tally& tally = brief_.since;
    tally.wait_seconds += seconds_since(computed);
    tally.train += score;
    tally.bytes_pushed += result.bytes_pushed;
    tally.staleness_max = std::max(tally.staleness_max, result.staleness);
    recent_ += score;
    co_return result.cut_due;
  }

  // The cut before this left all workers with the same weights, so they share the test set out.
  awaitable<void> evaluate() {
    brief_.tested = share();
    brief_.test = co_await run_on(compute_, [this] { return learner_->test(brief_.tested); });
    if (!std::isfinite(brief_.test.loss)) throw diverged(progress_.last.samples);
    co_await cut();
  }

  awaitable<void> record_evaluation(models::Score test, std::uint64_t samples) {
    const std::uint64_t whole_epochs = samples / epoch_samples_;
    progress_.last = {.epoch = samples >= total_samples_ ? job_.train.epochs : static_cast<double>(whole_epochs),
                      .samples = samples,
                      .train_seconds = progress_.total.train_seconds,
                      .train_loss = mean_loss(std::exchange(progress_.total.train, {})),
                      .test_loss = mean_loss(test),
                      .test_accuracy = static_cast<double>(test.correct) / static_cast<double>(test.samples)};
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
            .bytes_pushed = total.bytes_pushed,
            .workers_lost = total.workers_lost};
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
