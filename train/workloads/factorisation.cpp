// Matrix factorisation by SGD. A rating is the mean, a user's bias, an item's bias and the product of their factors.
// Users are shared out, and items are shared. In both tables a row is the factors and then the bias.

#include <cmath>
#include <unordered_map>

#include "base/errors.hpp"
#include "data/readers/ratings.hpp"
#include "train/problem.hpp"
#include "train/workloads/row_workload.hpp"

namespace paceline::train {
namespace {

using data::Rating;

std::unordered_map<std::string_view, std::uint32_t> places_of(const std::vector<std::string>& names) {
  std::unordered_map<std::string_view, std::uint32_t> places;
  for (const auto& name : names) places.emplace(name, places.size());
  return places;
}

data::RatingColumns columns_in(const Job& job) {
  return {job.data.user, job.data.item, job.data.label, job.data.ignore};
}

class Factorisation final : public RowWorkload<float> {
 public:
  Factorisation(const Job& job, const LogSink& log)
      : RowWorkload(job),
        rank_(static_cast<std::size_t>(job.model.rank)),
        penalty_(static_cast<float>(job.model.penalty.value_or(0))),
        ratings_(blaming("data.path", [&] { return data::read_ratings({job.data.path}, columns_in(job), log); })) {
    job.data.test.empty() ? hold_out(log) : read_test_set(log);
    for (const Rating& rating : ratings_.entries) mean_ += rating.value / static_cast<double>(items());
    set_tables({ratings_.items.size(), rank_ + 1}, {ratings_.users.size(), rank_ + 1}, "model.rank");
  }

  [[nodiscard]] std::size_t items() const override { return ratings_.entries.size(); }

  [[nodiscard]] std::string description() const override {
    return fmt::format("rank {} for {} ratings of {} items by {} users (checksum {})", rank_, items(),
                       ratings_.items.size(), ratings_.users.size(),
                       checksum_of(std::as_bytes(std::span(ratings_.entries))));
  }

  [[nodiscard]] Score score(const SparseState& shared, const SparseState& own) const override {
    const auto mean_loss = [&](const std::vector<Rating>& ratings, double penalty) {
      double sum = 0;
      for (const Rating& rating : ratings) {
        const float* user = &own.floats[rating.user * (rank_ + 1)];
        const float* item = &shared.floats[rating.item * (rank_ + 1)];
        sum += std::pow(error_of(rating, user, item), 2);
        for (std::size_t at = 0; at <= rank_; ++at) sum += penalty * (user[at] * user[at] + item[at] * item[at]);
      }
      return sum / static_cast<double>(ratings.size());
    };
    return {mean_loss(ratings_.entries, penalty_), test_.empty() ? std::nullopt : std::optional(mean_loss(test_, 0))};
  }

  [[nodiscard]] std::vector<std::string> save(const SparseState& shared, const SparseState& own,
                                              const RunFolder& folder) const override {
    std::array<std::vector<float>, 4> parts;
    for (std::size_t at = 0; at < own.floats.size(); ++at) parts[at % (rank_ + 1) / rank_].push_back(own.floats[at]);
    for (std::size_t at = 0; at < shared.floats.size(); ++at)
      parts[2 + at % (rank_ + 1) / rank_].push_back(shared.floats[at]);
    const std::array mean{static_cast<float>(mean_)};
    const std::vector<models::SavedTensor> tensors{{"user_factors", {own.keys.size(), rank_}, parts[0]},
                                                   {"user_bias", {own.keys.size()}, parts[1]},
                                                   {"item_factors", {shared.keys.size(), rank_}, parts[2]},
                                                   {"item_bias", {shared.keys.size()}, parts[3]},
                                                   {"mean", {1}, mean}};
    write_lines(folder.path() / "users.txt", ratings_.users);
    write_lines(folder.path() / "items.txt", ratings_.items);
    folder.write_model(tensors, {{"model", job().model.name}});
    return {};
  }

 private:
  // By chance, since even steps through a full matrix would take whole columns; and the same in every run.
  void hold_out(const LogSink& log) {
    Random random;
    const auto all = items();
    std::erase_if(ratings_.entries, [&](const Rating& rating) {
      const bool is_held = uniform_draw(random) < job().data.test_share && test_.size() + 1 < all;
      if (is_held) test_.push_back(rating);
      return is_held;
    });
    if (test_.empty()) return;
    log(Severity::info, fmt::format("{} of the {} ratings are held out as a test set", test_.size(), all));
  }

  void read_test_set(const LogSink& log) {
    const auto test =
        blaming("data.test", [&] { return data::read_ratings({job().data.test}, columns_in(job()), log); });
    const auto users = places_of(ratings_.users);
    const auto rated = places_of(ratings_.items);
    for (const Rating& rating : test.entries) {
      const auto user = users.find(test.users[rating.user]);
      const auto item = rated.find(test.items[rating.item]);
      if (user != users.end() && item != rated.end()) test_.push_back({user->second, item->second, rating.value});
    }
    if (test_.size() == test.entries.size()) return;
    log(Severity::warning,
        fmt::format("{} test ratings have a user or an item that the training data lacks, and are left out",
                    test.entries.size() - test_.size()));
  }

  [[nodiscard]] float error_of(const Rating& rating, const float* user, const float* item) const {
    float guess = static_cast<float>(mean_) + user[rank_] + item[rank_];
    for (std::size_t at = 0; at < rank_; ++at) guess += user[at] * item[at];
    return rating.value - guess;
  }

  void start(std::span<float> shared, std::span<float> own, Random& random) const override {
    constexpr double spread = 0.1;
    for (const auto table : {shared, own}) {
      for (std::size_t at = 0; at < table.size(); ++at) {
        if (at % (rank_ + 1) < rank_) table[at] = static_cast<float>(spread * (2 * uniform_draw(random) - 1));
      }
    }
  }

  // Users that are a little behind their items still make a model.
  void derive_shared(std::span<float> /*shared*/, std::span<const float> /*own*/) const override {}

  void choose_part(Share share, std::vector<std::uint32_t>& part, std::vector<RowKey>& keys) override {
    for (std::uint32_t at = 0; at < items(); ++at) {
      if (ratings_.entries[at].user % share.parts == share.place) part.push_back(at);
    }
    for (RowKey user = share.place; user < ratings_.users.size(); user += share.parts) keys.push_back(user);
  }

  void list_rows(std::span<const std::uint32_t> batch) override {
    for (const auto at : batch) want(ratings_.entries[at].item);
  }

  void learn(std::span<const std::uint32_t> batch, double rate_factor, Random& /*random*/) override {
    const auto rate = static_cast<float>(job().optimizer.lr.value_or(0) * rate_factor);
    for (const auto place : batch) {
      const Rating& rating = ratings_.entries[place];
      float* user = &own_rows()[rating.user / share().parts * (rank_ + 1)];
      float* item = shared_row(rating.item).data();
      const float error = error_of(rating, user, item);
      for (std::size_t at = 0; at < rank_; ++at) {
        const float before = user[at];
        user[at] += rate * (error * item[at] - penalty_ * before);
        item[at] += rate * (error * before - penalty_ * item[at]);
      }
      for (float* bias : {user + rank_, item + rank_}) *bias += rate * (error - penalty_ * *bias);
    }
  }

  std::size_t rank_;
  float penalty_;
  data::Ratings ratings_;
  std::vector<Rating> test_;
  double mean_ = 0;
};

}  // namespace

std::unique_ptr<Workload> make_factorisation(const Job& job, const LogSink& log) {
  return std::make_unique<Factorisation>(job, log);
}

}  // namespace paceline::train
