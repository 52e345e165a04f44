// `paceline doctor --gpu`: all that can be shown only where there is a GPU.

#include <algorithm>
#include <random>

#include "app/commands.hpp"
#include "app/console.hpp"
#include "app/trial_job.hpp"
#include "models/device_choice.hpp"
#include "models/feed.hpp"
#include "models/gpu_checks.hpp"
#include "transport/network.hpp"

namespace paceline::app {
namespace {

using Time = std::chrono::steady_clock;
using OnReady = std::function<void(std::size_t)>;

constexpr std::size_t batch = 64;
constexpr std::size_t side = 28;
constexpr std::uint32_t classes = 10;
constexpr std::size_t steps = 15;
constexpr Sgd rule{.lr = 0.02F, .momentum = 0.9F};
// Two runs are compared by what these first steps changed in the weights. Later, one bit of rounding would have grown
// to several percent.
constexpr std::size_t compared_steps = 2;
constexpr double drift_tolerance = 0.05;

// A short training run on made-up pictures, in which the class is the spacing of some bright lines.
class TrialRun {
 public:
  TrialRun(const models::DeviceChoice& device_choice, std::string_view model)
      : backend_(*device_choice.backend),
        gpu_{device_choice.gpu.value_or(0), backend_.stream().handle()},
        architecture_(models::reference_network(model, {1, side, side}, classes)),
        parameters_(models::parameters_of(architecture_)),
        initial_(models::initial_weights(parameters_, 0)) {}

  // With the update as a kernel.
  void run_alone() {
    std::vector<kernels::Update<kernels::SgdStep>> updates;
    std::vector<models::Binding> bindings;
    for (const auto& values : initial_) {
      const std::vector<float> zeros(values.size());
      float* gradient = stock_.put(zeros).data();
      updates.push_back({{rule.lr, rule.momentum}, gradient, stock_.put(values).data(), stock_.put(zeros).data()});
      bindings.push_back({updates.back().weights, gradient});
    }
    run(bindings,
        [&](const auto& pass) { pass([&](std::size_t i) { backend_.stream().run(initial_[i].size(), updates[i]); }); });
  }

  void run_on(blocking::Worker& worker) {
    std::vector<TensorSpec> tensors;
    tensors.reserve(parameters_.size());
    for (const auto& parameter : parameters_) {
      tensors.push_back(
          {parameter.name, parameter.shape, initial_[tensors.size()], static_cast<std::int32_t>(parameter.layer)});
    }
    auto table = worker.dense("model", tensors, rule, bsp(), {}, gpu_);
    std::vector<models::Binding> bindings(tensors.size());
    for (std::size_t i = 0; i < tensors.size(); ++i) bindings[i] = {table.weights(i).data(), table.gradient(i).data()};
    run(bindings, [&](const auto& pass) {
      auto step = table.begin(batch);
      pass([&](std::size_t i) { step.ready(i); });
      step.finish();
    });
    path = table.gpu_path();
  }

  [[nodiscard]] bool has_learnt() const { return losses.back() < 0.8 * losses.front(); }

  std::vector<double> losses;
  double step_ms = 0;  // The median.
  std::vector<float> change;
  std::string path;

 private:
  void draw(models::Feed& feed) {
    for (std::size_t sample = 0; sample < batch; ++sample) {
      const std::uint32_t label = feed.labels()[sample] = random_() % classes;
      for (std::size_t at = 0; at < side * side; ++at) {
        const auto line = label % 2 == 0 ? at / side : at % side;
        feed.values()[sample * side * side + at] =
            static_cast<std::byte>((line % (2 + label / 2) == 0 ? 150 : 0) + (at * 37 + sample) % 100);
      }
    }
    feed.upload();
  }

  void run(std::span<const models::Binding> bindings, const auto& take_step) {
    models::Network network(architecture_, backend_, batch, bindings);
    models::Feed feed(backend_, network, std::array{1 / 80.0F}, std::array{1.0F});
    draw(feed);
    std::vector<double> times_ms;
    while (times_ms.size() < steps) {
      const auto start = Time::now();
      take_step(
          [&](const OnReady& on_ready) { losses.push_back(feed.train(on_ready, [&] { draw(feed); }).loss / batch); });
      times_ms.push_back(std::chrono::duration<double, std::milli>(Time::now() - start).count());
      if (times_ms.size() == compared_steps) note_change(bindings);
    }
    std::ranges::sort(times_ms);
    step_ms = times_ms[steps / 2];
  }

  void note_change(std::span<const models::Binding> bindings) {
    for (std::size_t i = 0; i < initial_.size(); ++i) {
      const auto weights = stock_.get({bindings[i].weights, initial_[i].size()});
      std::ranges::transform(weights, initial_[i], std::back_inserter(change), std::minus());
    }
  }

  models::Backend& backend_;
  Gpu gpu_;
  models::Stock stock_{backend_};
  models::Architecture architecture_;
  std::vector<models::Parameter> parameters_;
  std::vector<std::vector<float>> initial_;
  std::mt19937 random_{1};
};

class GpuDoctor {
 public:
  int run() {
    const models::DeviceChoice device_choice = models::choose_device({.device = "cuda"});
    console_.line(fmt::format("checking {}{}", device_choice.description,
                              device_choice.is_shared ? ", which a worker is using" : ""));
    attempt([&] { check_gpu_direct(device_choice.gpu.value_or(0)); });
    const auto exact = models::gpu_backend(device_choice.gpu.value_or(0), models::Precision::fp32);
    show("kernels", [&] { return models::check_kernels(*exact); });
    show("layers in fp32", [&] { return models::check_layers(*exact, models::Precision::fp32); });
    show("layers in TF32", [&] { return models::check_layers(*device_choice.backend, models::Precision::tf32); });
    show("networks in fp32", [&] { return models::check_networks(*exact); });
    for (const std::string_view model : {"cnn", "resnet20"}) attempt([&] { train(device_choice, model); });
    console_.line(failures_ == 0 ? "the GPU passed every check" : fmt::format("{} of the checks failed", failures_));
    return failures_ == 0 ? status_done : status_failed;
  }

 private:
  void verdict(bool passed, std::string_view text) {
    failures_ += passed ? 0 : 1;
    console_.line(fmt::format("  {:<6} {}", passed ? "ok" : "FAILED", text));
  }

  // So that one run shows as many faults as it can.
  void attempt(const std::function<void()>& action) {
    try {
      action();
    } catch (const Error& error) {
      verdict(false, error.what());
    }
  }

  void show(std::string_view title, const std::function<std::vector<models::Check>()>& checks) {
    console_.line(fmt::format("{}, and their relative error against the CPU", title));
    attempt([&] {
      for (const auto& check : checks()) {
        const auto finding = check.failure.empty() ? fmt::format("{:.1e}", check.error) : check.failure;
        verdict(check.passed(), fmt::format("{:<44} {}", check.name, finding));
      }
    });
  }

  // Declaring a table makes the trial transfer.
  void check_gpu_direct(int gpu) {
    console_.line("GPUDirect, and its trial transfer");
    try {
      (void)require_transport(Transport::rdma);
    } catch (const Error& error) {
      return console_.line(fmt::format("  absent rdma: {}", error.what()));
    }
    std::string path;
    std::string explanation;
    const auto log = [&](Severity /*severity*/, std::string_view line) {
      if (line.find(" GPU by ") != std::string_view::npos) explanation = line;
    };
    const auto declare = [&](blocking::Worker& worker) {
      path = worker.dense("trial", {{"values", {gpu_page_bytes}}}, Add{}, bsp(), {}, Gpu{gpu}).gpu_path();
    };
    run_trial_job(Transport::rdma, declare, log, {.near = gpus().list().at(static_cast<std::size_t>(gpu)).pci_address});
    if (path != "staging") return verdict(true, fmt::format("{} passed its trial transfer, both ways", path));
    if (explanation.find("failed its trial") != std::string::npos) return verdict(false, explanation);
    console_.line(fmt::format("  absent {}", explanation));
  }

  void train(const models::DeviceChoice& device_choice, std::string_view model) {
    console_.line(fmt::format("{} for {} steps of {} samples", model, steps, batch));
    TrialRun alone(device_choice, model);
    alone.run_alone();
    verdict(alone.has_learnt(),
            fmt::format("with no communication: {:.2f} ms a step, and the loss goes from {:.2f} to {:.2f}",
                        alone.step_ms, alone.losses.front(), alone.losses.back()));
    for (const auto transport : {Transport::shm, Transport::rdma, Transport::tcp}) {
      try {
        (void)require_transport(transport);
      } catch (const Error& error) {
        console_.line(fmt::format("  absent {}: {}", to_string(transport), error.what()));
        continue;
      }
      attempt([&] {
        TrialRun trial(device_choice, model);
        const auto log = [this](Severity severity, std::string_view line) {
          if (severity == Severity::warning) console_.warning(line);
          if (line.find(" GPU by ") != std::string_view::npos) console_.line(fmt::format("         {}", line));
        };
        run_trial_job(transport, [&](blocking::Worker& worker) { trial.run_on(worker); }, log);
        const double drift = models::relative_error(trial.change, alone.change);
        verdict(
            trial.has_learnt() && drift <= drift_tolerance,
            fmt::format("with a shard over {} by {}: {:.2f} ms a step ({:.2f} times), and the weights differ by {:.1e}",
                        to_string(transport), trial.path, trial.step_ms, trial.step_ms / alone.step_ms, drift));
      });
    }
  }

  Console console_;
  int failures_ = 0;
};

}  // namespace

int gpu_doctor_command() { return GpuDoctor().run(); }

}  // namespace paceline::app
