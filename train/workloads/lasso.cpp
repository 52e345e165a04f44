// Lasso by coordinate descent, for |y - Xw - b|² / 2n + penalty |w|₁. Features are shared out, each with its weight in
// a row of its own. The shared table has Xw in blocks, and then a row that starts with its mean.
//
// The intercept b comes of centring. A feature that is mostly zeros stays as it is, and its mean is allowed for.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/errors.hpp"
#include "data/readers/regression.hpp"
#include "train/job/stages.hpp"
#include "train/problem.hpp"
#include "train/workloads/row_workload.hpp"

namespace paceline::train {
namespace {

constexpr std::size_t samples_per_row = 16;

class Lasso final : public RowWorkload<float> {
 public:
  Lasso(const Job& job, const LogSink& log, bool is_version_1 = false)
      : RowWorkload(job),
        penalty_(job.model.penalty.value_or(0)),
        staleness_(stages_of(job).front().consistency.staleness.value_or(1)),
        data_(blaming("data.path",
                      [&] {
                        return data::read_regression(
                            {job.data.path},
                            {{.label = job.data.label, .is_version_1 = is_version_1}, job.data.ignore, job.data.keep},
                            log);
                      })),
        count_(static_cast<double>(data_.targets.size())),
        mean_key_((data_.targets.size() + samples_per_row - 1) / samples_per_row),
        target_mean_(std::accumulate(data_.targets.begin(), data_.targets.end(), 0.0) / count_) {
    for (auto& cells : data_.features) moments_.push_back(measure(cells));
    set_tables({mean_key_ + 1, samples_per_row}, {items(), 1}, "the number of samples");
  }

  [[nodiscard]] std::size_t items() const override { return data_.features.size(); }

  [[nodiscard]] std::string description() const override {
    return fmt::format("{} features of {} samples (checksum {})", items(), data_.targets.size(),
                       checksum_of(std::as_bytes(std::span(moments_))));
  }

  // The first release took no offsets off, which changes the checksum but not what the weights mean.
  [[nodiscard]] bool is_described_by(const std::string& text) const override {
    if (text == description()) return true;
    return (!data_.offsets.empty() || data_.target_offset != 0) &&
           text == Lasso(job(), [](Severity, std::string_view) {}, true).description();
  }

  [[nodiscard]] Score score(const SparseState& /*shared*/, const SparseState& own) const override {
    const auto fit = fit_of(own.floats);
    double sum = 0;
    for (std::size_t sample = 0; sample < data_.targets.size(); ++sample) {
      sum += std::pow(data_.targets[sample] - target_mean_ - (fit[sample] - fit.back()), 2) / (2 * count_);
    }
    for (const float weight : own.floats) sum += penalty_ * std::abs(weight);
    return {sum};
  }

  [[nodiscard]] std::vector<std::string> save(const SparseState& /*shared*/, const SparseState& own,
                                              const RunFolder& folder) const override {
    double intercept = data_.target_offset + target_mean_;
    for (std::size_t feature = 0; feature < items(); ++feature) {
      const double offset = data_.offsets.empty() ? 0 : data_.offsets[feature];
      intercept -= own.floats[feature] * (offset + moments_[feature].mean + moments_[feature].shift);
    }
    const std::array bias{static_cast<float>(intercept)};
    const std::vector<models::SavedTensor> tensors{{"weight", {1, items()}, own.floats}, {"bias", {1}, bias}};
    write_lines(folder.path() / "features.txt", data_.names);
    folder.write_model(tensors, {{"model", job().model.name}});
    return {fmt::format("{} of {} weights are not zero", items() - std::ranges::count(own.floats, 0.0F), items())};
  }

 private:
  using Cell = data::Regression::Cell;

  struct Moments {
    double shift = 0;  // That was taken off each value.
    double mean = 0;
    double variance = 0;
    double with_target = 0;  // The covariance.
  };

  // A mean far above the deviation would drown the feature in the rounding of Xw, and only a dense one can have that.
  Moments measure(std::vector<Cell>& cells) const {
    const auto mean_of = [&] {
      return std::accumulate(cells.begin(), cells.end(), 0.0, [](double sum, Cell cell) { return sum + cell.value; }) /
             count_;
    };
    Moments moments;
    if (2 * cells.size() > data_.targets.size()) {
      moments.shift = mean_of();
      std::vector<Cell> all(data_.targets.size());
      for (std::uint32_t sample = 0; sample < all.size(); ++sample)
        all[sample] = {sample, static_cast<float>(-moments.shift)};
      for (const auto [sample, value] : cells) all[sample].value = static_cast<float>(value - moments.shift);
      cells = std::move(all);
    }
    moments.mean = mean_of();
    moments.variance = std::pow(moments.mean, 2) * (1 - static_cast<double>(cells.size()) / count_);
    for (const auto [sample, value] : cells) {
      moments.variance += std::pow(value - moments.mean, 2) / count_;
      moments.with_target += value * (data_.targets[sample] - target_mean_) / count_;
    }
    return moments;
  }

  // Xw, and then its mean.
  [[nodiscard]] std::vector<double> fit_of(std::span<const float> weights) const {
    std::vector<double> fit(data_.targets.size() + 1);
    for (std::size_t feature = 0; feature < items(); ++feature) {
      const double weight = weights[feature];
      for (const auto [sample, value] : data_.features[feature]) fit[sample] += weight * value;
      fit.back() += weight * moments_[feature].mean;
    }
    return fit;
  }

  void start(std::span<float> /*shared*/, std::span<float> /*own*/, Random& /*random*/) const override {}

  void derive_shared(std::span<float> shared, std::span<const float> own) const override {
    const auto fit = fit_of(own);
    std::transform(fit.begin(), fit.end() - 1, shared.begin(), [](double value) { return static_cast<float>(value); });
    shared[mean_key_ * samples_per_row] = static_cast<float>(fit.back());
  }

  void choose_part(Share share, std::vector<std::uint32_t>& part, std::vector<RowKey>& keys) override {
    for (RowKey feature = share.place; feature < items(); feature += share.parts) {
      part.push_back(static_cast<std::uint32_t>(feature));
      keys.push_back(feature);
    }
  }

  void list_rows(std::span<const std::uint32_t> batch) override {
    want(mean_key_);
    for (const auto feature : batch) {
      for (const Cell cell : data_.features[feature]) want(cell.sample / samples_per_row);
    }
  }

  // Features that are alike would all be moved to close the same gap, by workers that do not see each other. So each
  // acts as if so many did the same as it does; more, if it can go round its part again before it sees them.
  [[nodiscard]] double damping(std::size_t batch) const {
    if (job().model.damping) return *job().model.damping;
    const double unseen_rounds = (staleness_ + 1.0) * static_cast<double>(batch) / static_cast<double>(part_size());
    return share().parts == 1 ? 1 : static_cast<double>(share().parts) * std::max(1.0, unseen_rounds);
  }

  void learn(std::span<const std::uint32_t> batch, double /*rate_factor*/, Random& /*random*/) override {
    const auto fit = shared_rows();
    const auto place_of = [&](std::size_t sample) {
      return static_cast<std::size_t>(&shared_row(sample / samples_per_row)[sample % samples_per_row] - fit.data());
    };
    const auto mean_place = place_of(mean_key_ * samples_per_row);
    const double times = damping(batch.size());
    std::vector<double> moved(fit.size());
    const auto seen = [&](std::size_t place) { return fit[place] + times * moved[place]; };
    for (const auto feature : batch) {
      const Moments& moments = moments_[feature];
      if (moments.variance == 0) continue;
      double slope = moments.with_target + moments.mean * seen(mean_place);
      for (const auto [sample, value] : data_.features[feature]) slope -= value * seen(place_of(sample)) / count_;
      float& weight = own_rows()[feature / share().parts];
      const double curvature = times * moments.variance;
      const double free = weight + slope / curvature;
      const auto next = static_cast<float>(free - std::clamp(free, -penalty_ / curvature, penalty_ / curvature));
      const double change = static_cast<double>(next) - std::exchange(weight, next);
      if (change == 0) continue;
      for (const auto [sample, value] : data_.features[feature]) moved[place_of(sample)] += change * value;
      moved[mean_place] += change * moments.mean;
    }
    for (std::size_t place = 0; place < fit.size(); ++place) fit[place] = static_cast<float>(fit[place] + moved[place]);
  }

  double penalty_;
  std::uint32_t staleness_;
  data::Regression data_;
  double count_;
  RowKey mean_key_;
  double target_mean_;
  std::vector<Moments> moments_;
};

}  // namespace

std::unique_ptr<Workload> make_lasso(const Job& job, const LogSink& log) { return std::make_unique<Lasso>(job, log); }

}  // namespace paceline::train
