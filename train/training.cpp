#include "train/training.hpp"

#include <cmath>
#include <cstring>
#include <set>
#include <thread>

#include <boost/asio/thread_pool.hpp>
#include <fmt/format.h>
#include <paceline/run_on.hpp>
#include <paceline/worker.hpp>

#include "base/errors.hpp"
#include "train/learner.hpp"
#include "train/straggler.hpp"

namespace paceline::train {
namespace {

using boost::asio::awaitable;
using Time = std::chrono::steady_clock;

constexpr std::chrono::milliseconds progress_interval{100};

double seconds_since(Time::time_point start) { return std::chrono::duration<double>(Time::now() - start).count(); }

// What a worker brings to the cut that ends an evaluation.
struct Tally {
  models::Score train;  // In this epoch.
  models::Score test;
  double wait_seconds = 0;  // These three are since the start.
  std::uint64_t bytes_pushed = 0;
  std::uint64_t staleness_max = 0;

  [[nodiscard]] std::string bytes() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }

  static Tally sum_of(const std::vector<std::string>& states) {
    Tally sum;
    for (const auto& state : states) {
      Tally one;
      if (state.size() == sizeof one) std::memcpy(static_cast<void*>(&one), state.data(), sizeof one);
      sum.train += one.train;
      sum.test += one.test;
      sum.wait_seconds += one.wait_seconds;
      sum.bytes_pushed += one.bytes_pushed;
      sum.staleness_max = std::max(sum.staleness_max, one.staleness_max);
    }
    return sum;
  }
};

double mean_loss(const models::Score& score) { return score.loss / static_cast<double>(score.samples); }

class Training {
 public:
  Training(Job job, Worker& worker, RunFolder folder, Observer& observer)
      : job_(std::move(job)), worker_(worker), folder_(std::move(folder)), observer_(observer) {}

  awaitable<void> run() {
    co_await run_on(compute_, [this] { learner_ = std::make_unique<Learner>(job_, worker_.rank()); });
    epoch_samples_ = learner_->dataset().train.size();
    const Table table = co_await declare_table();
    const auto total = samples_in(job_.train.epochs, epoch_samples_);
    // A cut leaves all workers with one count of samples, so all aim at the same boundary.
    while (table.samples() < total) {
      co_await train_until(table, std::min(total, (table.samples() / epoch_samples_ + 1) * epoch_samples_));
      const std::uint64_t whole_epochs = table.samples() / epoch_samples_;
      metrics_.epoch = table.samples() >= total ? job_.train.epochs : static_cast<double>(whole_epochs);
      metrics_.samples = table.samples();
      co_await evaluate();
    }
    if (worker_.rank() != 0) co_return;
    const Summary summary = summarise();
    co_await run_on(compute_, [&] {
      save_model(table);
      folder_.write_summary(summary);
    });
    observer_.on_summary(summary);
  }

 private:
  awaitable<Table> declare_table() {
    const auto& parameters = learner_->parameters();
    const auto initial = co_await run_on(
        compute_, [&] { return models::initial_weights(parameters, static_cast<std::uint64_t>(job_.train.seed)); });
    std::vector<TensorSpec> tensors;
    tensors.reserve(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      tensors.push_back(
          {parameters[i].name, parameters[i].shape, initial[i], static_cast<std::int32_t>(parameters[i].layer)});
    }
    const Table table = co_await worker_.dense("model", tensors, rule_of(job_), consistency_of(job_),
                                               schedule_of(job_, epoch_samples_));

    std::vector<models::Binding> bindings(parameters.size());
    for (std::size_t i = 0; i < parameters.size(); ++i)
      bindings[i] = {table.weights(i).data(), table.gradient(i).data()};
    co_await run_on(compute_, [&] { learner_->bind(bindings); });
    co_await worker_.cut();  // So that all start together, and nobody's set-up counts as training.
    co_return table;
  }

  awaitable<void> train_until(Table table, std::uint64_t samples) {
    const auto start = Time::now();
    tally_.train = {};
    while (table.samples() < samples) {
      const auto delay = straggler_delay(job_, worker_.rank(), table.clock());
      Step step = table.begin(static_cast<std::uint64_t>(job_.train.batch));
      const auto score = co_await run_on(compute_, [&] {
        std::this_thread::sleep_for(delay);
        return learner_->learn([&step](std::size_t parameter) { step.ready(parameter); });
      });
      const auto computed = Time::now();
      const StepResult result = co_await step.finish();
      if (!std::isfinite(score.loss) || result.chunks_refused > 0) throw diverged(table.samples());
      tally_.wait_seconds += seconds_since(computed);
      tally_.train += score;
      tally_.bytes_pushed += result.bytes_pushed;
      tally_.staleness_max = std::max(tally_.staleness_max, result.staleness);
      show_progress(score, table.samples(), start);
    }
    const auto arrived = Time::now();
    co_await worker_.cut();
    tally_.wait_seconds += seconds_since(arrived);
    metrics_.train_seconds += seconds_since(start);
  }

  // The cut before this left all workers with the same weights, so they share the test set out.
  awaitable<void> evaluate() {
    tally_.test = co_await run_on(compute_, [this] { return learner_->test(); });
    const auto states = co_await worker_.cut(tally_.bytes());
    total_ = Tally::sum_of(states);
    if (!std::isfinite(total_.test.loss)) throw diverged(metrics_.samples);
    metrics_.train_loss = mean_loss(total_.train);
    metrics_.test_loss = mean_loss(total_.test);
    metrics_.test_accuracy = static_cast<double>(total_.test.correct) / static_cast<double>(total_.test.samples);
    if (worker_.rank() != 0) co_return;
    co_await run_on(compute_, [this] { folder_.append_metrics(metrics_); });
    observer_.on_evaluation(metrics_);
  }

  void show_progress(const models::Score& score, std::uint64_t samples, Time::time_point epoch_start) {
    recent_ += score;
    if (worker_.rank() != 0 || Time::now() - shown_at_ < progress_interval) return;
    shown_at_ = Time::now();
    observer_.on_progress({.epoch = static_cast<double>(samples) / static_cast<double>(epoch_samples_),
                           .samples = samples,
                           .train_seconds = metrics_.train_seconds + seconds_since(epoch_start),
                           .train_loss = mean_loss(std::exchange(recent_, {}))});
  }

  [[nodiscard]] Error diverged(std::uint64_t samples) const {
    return running_error(
        "training diverged to NaN or infinity on worker {} after {} samples; lower optimizer.lr (now {}), or set "
        "optimizer.warmup_epochs",
        worker_.rank(), samples, job_.optimizer.lr.value_or(0));
  }

  [[nodiscard]] Summary summarise() const {
    std::set<std::string_view> transports;
    for (const auto transport : worker_.transports()) transports.insert(to_string(transport));
    return {.last = metrics_,
            .transport = transports.empty() ? "none" : fmt::format("{}", fmt::join(transports, "+")),
            .device = std::string(learner_->device()),
            .staleness_max = total_.staleness_max,
            .wait_fraction = std::min(1.0, total_.wait_seconds / (metrics_.train_seconds * worker_.workers())),
            .bytes_pushed = total_.bytes_pushed};
  }

  void save_model(const Table& table) const {
    std::vector<models::SavedTensor> tensors;
    for (const auto& parameter : learner_->parameters()) {
      tensors.push_back({parameter.name, parameter.shape, table.weights(tensors.size())});
    }
    const data::Dataset& dataset = learner_->dataset();
    folder_.write_model(tensors,
                        {{"model", job_.model.name},
                         {"input_shape", fmt::format("[{}, {}, {}]", dataset.channels, dataset.height, dataset.width)},
                         {"input_mean", fmt::format("{}", dataset.mean)},
                         {"input_std", fmt::format("{}", dataset.deviation)}});
  }

  Job job_;
  Worker& worker_;
  RunFolder folder_;
  Observer& observer_;
  std::unique_ptr<Learner> learner_;
  boost::asio::thread_pool compute_{1};
  std::size_t epoch_samples_ = 0;

  Tally tally_;
  Tally total_;
  Metrics metrics_;
  models::Score recent_;
  Time::time_point shown_at_;
};

}  // namespace

awaitable<void> run_training_worker(Job job, Options options, RunFolder folder, Observer& observer) {
  Worker worker = co_await Worker::join(options);
  Training training(std::move(job), worker, std::move(folder), observer);
  try {
    co_await training.run();
  } catch (const std::bad_alloc&) {
    const auto cause = fmt::format("worker {} ran out of memory; lower train.batch or cluster.workers", worker.rank());
    worker.abort(cause);
    throw Error(cause);
  } catch (const std::exception& error) {
    worker.abort(error.what());
    throw;
  }
  co_await worker.leave();
}

}  // namespace paceline::train
